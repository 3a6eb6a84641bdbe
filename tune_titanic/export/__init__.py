"""The ensemble as ONNX or as a torch module."""
