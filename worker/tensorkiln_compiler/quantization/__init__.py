"""Lowers a float model's precision from samples, and measures what that costs and gains."""
