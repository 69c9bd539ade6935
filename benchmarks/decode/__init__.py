"""Text generation on the CPU, beside ONNX Runtime and llama.cpp."""
