"""Attaches the runtime to diffusers pipelines, and knows the conventions of their models."""
