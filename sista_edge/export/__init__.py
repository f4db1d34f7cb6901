"""Graphs for other runtimes, and the checks that they match PyTorch."""
