"""All that knows diffusers, transformers or peft."""
