"""Step caches, which reuse a denoiser's work from one step in later ones."""
