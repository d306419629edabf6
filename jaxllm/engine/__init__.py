"""The host's side: loading, the scheduler and the runner, and the calls that users make on top of them."""
