"""Eight-bit builds on the CPU, beside ONNX Runtime and OpenVINO."""
