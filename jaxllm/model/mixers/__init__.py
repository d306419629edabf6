"""The part of a layer that mixes tokens. Each kind is one file with `parameters`, `state` and `apply`."""
