"""Loading any pipeline and its LoRAs by name, for the commands, the server and the benchmarks."""

from hotplate.loading.loras import LoraSelector, is_control_lora, load_lora
from hotplate.loading.sources import (
    default_dtype,
    hide_progress_bars,
    load_for_device,
    load_pipeline,
)

__all__ = [
    "LoraSelector",
    "default_dtype",
    "hide_progress_bars",
    "is_control_lora",
    "load_for_device",
    "load_lora",
    "load_pipeline",
]
