"""From a model to a library. Each stage takes a value and returns the next."""
