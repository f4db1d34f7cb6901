"""Adapt an image classifier to a new domain from one unlabeled image. The verbs are in `sista_edge.api`."""

__version__ = "0.5.0"
