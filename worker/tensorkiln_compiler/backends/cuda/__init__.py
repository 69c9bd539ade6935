"""Our CUDA kernels: templates in `kernels/`, and the rules that fill them in."""
