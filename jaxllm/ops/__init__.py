"""The three ops that carry the speed, each a plain JAX reference and a way to its tuned back ends."""
