"""Adaptation: a content source and a style model yield image pairs for a learner, which the guard checks."""
