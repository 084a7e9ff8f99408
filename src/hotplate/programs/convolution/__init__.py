"""Convolutions on a CPU by Winograd's algorithm, with the work around them fused in."""
