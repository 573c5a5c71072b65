"""Trained nets as ONNX models. Only `model.py` needs the extra."""
