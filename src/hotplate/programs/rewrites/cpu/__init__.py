"""Rewrites for a CPU. They always apply, since each is known to be faster there."""
