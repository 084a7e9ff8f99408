"""Step caches, which reuse a denoiser's work from one step in later ones.

`protocol` says what a step cache is, `registry` lists them, and `session` runs one during a
pipeline's call. docs/internals/step-caches.md shows how to add one.
"""
