"""The immutable KV cache."""
