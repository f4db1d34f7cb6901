"""Access to the CPU, the CUDA driver and TensorRT."""
