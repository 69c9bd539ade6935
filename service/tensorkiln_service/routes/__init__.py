"""The HTTP routes, by subject. Each is a few lines over the stores."""
