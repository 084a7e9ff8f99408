"""Quantization: weight formats, quantized tensors, and the calibration that chooses layers."""
