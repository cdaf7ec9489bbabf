"""Decoders, which are policies, and the one runner that executes them."""
