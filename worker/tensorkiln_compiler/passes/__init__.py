"""Rewrites of the model, one a file. `pipeline.py` gives their order."""
