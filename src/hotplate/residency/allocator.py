"""TRANSITIONAL: import this from `budget`."""

from hotplate.residency.budget import Memory

__all__ = ["Memory"]
