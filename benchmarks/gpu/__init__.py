"""Times TensorKiln's CUDA libraries beside stock TVM and PyTorch: `make bench-gpu`."""
