"""TensorRT engine builds and their cache."""
