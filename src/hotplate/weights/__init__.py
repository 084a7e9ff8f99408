"""The user's tensors, their host copy, and the recipe that makes a device copy."""
