"""ONNX graphs of the supported architectures, built from published weights."""
