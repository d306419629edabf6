"""The host's side: loading, the slot scheduler, and the calls that users make on top of it."""
