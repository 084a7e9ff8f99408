"""The LoRAs that a served model has loaded."""

import itertools
from collections import OrderedDict
from typing import Any

from hotplate.errors import LoraError
from hotplate.loading import LoraSelector, is_control_lora, load_lora
from hotplate.serve.errors import ApiError, quoted
from hotplate.serve.loras import Loras, ServedLora


class LoraCache:
    """Keeps the most recently used LoRAs loaded in one pipeline. For the device's thread alone."""

    def __init__(self, pipe: Any, capacity: int) -> None:
        self._pipe, self._capacity = pipe, capacity
        self._loaded: OrderedDict[ServedLora, str] = OrderedDict()
        self._notes: dict[str, list[str]] = {}
        self._active: Loras | None = ()
        self._numbers = itertools.count()
        self._selector = LoraSelector(pipe)

    def __len__(self) -> int:
        return len(self._loaded)

    def activate(self, loras: Loras) -> None:
        """Make exactly these LoRAs active, loading those that are missing."""
        if loras == self._active:
            return
        self._active = None  # unknown, should any of this fail
        files = [file for file, _ in loras]
        for file in filter(self._loaded.__contains__, files):
            self._loaded.move_to_end(file)
        for file in files:
            if file not in self._loaded:
                self._load(file)
        self._selector.select({self._loaded[file]: scale for file, scale in loras})
        self._active = loras

    def notes(self) -> list[str]:
        """Return what loading has left out of the active LoRAs."""
        return [note for file, _ in self._active or () for note in self._notes[self._loaded[file]]]

    def _load(self, file: ServedLora) -> None:
        if is_control_lora(self._pipe, file.path):
            message = (
                f"{quoted(file.name)} is a control LoRA, which would change the model for every "
                "request; use it from Python, with FluxControlPipeline"
            )
            raise ApiError(400, message, "lora", "invalid_lora")
        if len(self._loaded) >= self._capacity:
            _, oldest = self._loaded.popitem(last=False)
            del self._notes[oldest]
            self._pipe.delete_adapters(oldest)
        adapter = f"served_{next(self._numbers)}"  # peft refuses names with dots
        try:
            notes = load_lora(
                self._pipe, str(file.path.parent), adapter, weight_name=file.path.name
            )
        except LoraError as error:
            cause = str(error).replace(str(file.path.parent), "lora_dir")
            raise ApiError(400, cause, "lora", "invalid_lora") from error
        self._loaded[file] = adapter
        self._notes[adapter] = [f"{quoted(file.name)}: {note}" for note in notes]
