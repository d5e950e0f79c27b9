"""These modules build ONNX graphs of the supported architectures from published weights."""
