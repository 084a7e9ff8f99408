"""How much device memory a forward needs for its activations, and making room for them."""
