"""What every floor of the compiler speaks of: types, sizes, the graph and kernels."""
