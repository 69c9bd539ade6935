"""Runs an exported library and compares it with the original model."""
