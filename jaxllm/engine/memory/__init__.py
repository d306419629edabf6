"""The engine's cache: who holds which page, the prefixes that are kept, and the arrays and files behind them."""
