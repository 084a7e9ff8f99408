"""Compiled code for one kind of block. Weights are its arguments."""
