"""Data, networks, training, adaptation and inference."""
