"""Optimizers and optimization steps shared by training and adaptation."""
