"""Bundles: an accelerated model on disk. docs/bundles.md describes the format."""
