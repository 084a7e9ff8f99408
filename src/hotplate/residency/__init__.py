"""Which weights are on the device now, under a memory budget."""
