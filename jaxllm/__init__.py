"""Fast LLM inference in JAX."""
