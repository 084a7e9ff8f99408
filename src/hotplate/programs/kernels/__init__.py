"""Fused kernels. Each module has a function that launches one, and its `reference` in plain torch.

Rewrites put those functions into graphs. Only a build worker calls them, and so imports `jit`.
"""
