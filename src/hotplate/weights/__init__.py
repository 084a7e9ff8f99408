"""A model's weights: the user's tensors, their flat host buffers, and how device copies are made.

docs/internals/weights.md explains the design.
"""
