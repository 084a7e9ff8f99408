"""The only code that knows diffusers: finding blocks, patching modules and pipelines."""
