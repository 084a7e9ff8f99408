"""The modules that run as programs: blocks, and the layers between them."""
