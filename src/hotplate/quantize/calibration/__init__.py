"""Measures the error that quantizing each layer adds, and chooses the layers to quantize."""
