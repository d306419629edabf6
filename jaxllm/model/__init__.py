"""The parameter tree and the one decoder that reads it."""
