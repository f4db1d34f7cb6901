"""CPU convolutions implemented as matrix products."""
