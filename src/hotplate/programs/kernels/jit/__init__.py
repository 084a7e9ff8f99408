"""The kernels' Triton code.

Inductor copies the source of these functions into a module of its own, inside a string. So they
have comments and no docstrings, and their annotations name nothing but `tl`. Pointers and constants
are in capitals, and a pointer that is None leaves its step out. Offsets are 64 bits wide.
"""
