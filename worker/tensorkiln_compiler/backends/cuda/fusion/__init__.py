"""Graph rewrites that join what only CUDA's kernels can compute as one."""
