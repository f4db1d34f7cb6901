"""The implementations of percentile pruning: reference, CPU and CUDA. Their results are bit-identical."""
