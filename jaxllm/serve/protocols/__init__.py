"""A file for each protocol. Each reads its body into a `Query`, and writes the engine's pieces in its own shapes."""
