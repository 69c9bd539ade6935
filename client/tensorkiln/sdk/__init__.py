"""The Python clients of a service, and exporting a model for them."""
