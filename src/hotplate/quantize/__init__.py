"""Quantized weights and products, measuring what each layer costs, and choosing layers."""
