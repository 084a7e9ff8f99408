"""LoRAs: loading them, following peft's layers, and merging them into device weights.

Only `loading` and `parsing` import diffusers or peft. docs/internals/lora.md gives the design.
"""
