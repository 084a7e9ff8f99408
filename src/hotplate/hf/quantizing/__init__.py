"""Quantizing a pipeline's components: when they are calibrated, on what, and the outcome."""
