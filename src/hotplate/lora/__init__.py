"""LoRAs: following peft's layers, loading files, and fusing."""
