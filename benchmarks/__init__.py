"""Accuracy and speed measurements. Run each as `python -m benchmarks.NAME` to print its table."""
