"""Low-level operators: percentile pruning, CPU convolutions, and access to the hardware."""
