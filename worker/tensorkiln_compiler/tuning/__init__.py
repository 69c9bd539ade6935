"""Times the options of the costliest kernels, within a budget."""
