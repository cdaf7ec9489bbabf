"""A model for lm-evaluation-harness. Importing `model` registers it as `d2f`."""
