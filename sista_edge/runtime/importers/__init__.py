"""Importing classifiers, generators and encoders from third-party checkpoints."""
