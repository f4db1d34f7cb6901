"""Numerical comparison of each backend with PyTorch."""
