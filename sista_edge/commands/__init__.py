"""One module per command. Each validates its options, calls the lower layers and returns a result."""
