"""Bundles: an accelerated pipeline or model on disk, with no pickles in it.

`writer.save` and `reader.load` are the entry points. docs/internals/bundle-format.md describes the
format.
"""
