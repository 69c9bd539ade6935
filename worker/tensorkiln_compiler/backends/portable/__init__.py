"""The GPUs other than NVIDIA's, for which TVM generates every kernel."""
