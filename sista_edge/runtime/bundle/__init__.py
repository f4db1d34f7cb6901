"""The bundle format: manifest, storage and weights."""
