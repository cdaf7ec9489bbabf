"""What d2f_ext knows of models: their parts, their checkpoints, and how to run their layers."""
