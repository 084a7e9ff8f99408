"""The LoRAs that a checkpoint has loaded."""

import itertools
from collections import OrderedDict
from typing import Any

from hotplate.errors import LoraError
from hotplate.hf.loading import OwnLoras, load_lora
from hotplate.serve.errors import ApiError, quoted
from hotplate.serve.loras import LoraFile, Loras


class Adapters:
    """Keeps the most recently used LoRAs loaded in one pipeline. For the device's thread alone."""

    def __init__(self, pipe: Any, capacity: int) -> None:
        self._pipe, self._capacity = pipe, capacity
        self._loaded: OrderedDict[LoraFile, str] = OrderedDict()
        self._notes: dict[str, list[str]] = {}
        self._active: Loras | None = ()
        self._numbers = itertools.count()
        self._own = OwnLoras(pipe)

    def __len__(self) -> int:
        return len(self._loaded)

    def activate(self, loras: Loras) -> None:
        if loras == self._active:
            return
        self._active = None  # unknown, should any of this fail
        files = [file for file, _ in loras]
        for file in filter(self._loaded.__contains__, files):
            self._loaded.move_to_end(file)
        for file in files:
            if file not in self._loaded:
                self._load(file)
        if loras:
            self._pipe.enable_lora()
            self._pipe.set_adapters([self._loaded[f] for f in files], [s for _, s in loras])
        elif self._loaded:
            self._pipe.disable_lora()
        self._own.restore()
        self._active = loras

    def notes(self) -> list[str]:
        """What loading has left out of the active LoRAs."""
        return [note for file, _ in self._active or () for note in self._notes[self._loaded[file]]]

    def _load(self, file: LoraFile) -> None:
        if _rewrites_model(self._pipe, file):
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


def _rewrites_model(pipe: Any, file: LoraFile) -> bool:
    """FLUX's loader overwrites norms and widens the input layer, and no switch turns that off."""
    norms = getattr(pipe, "_control_lora_supported_norm_keys", None)
    if norms is None:
        return False
    try:
        tensors = pipe.lora_state_dict(str(file.path.parent), weight_name=file.path.name)
    except Exception:  # loading it will say what is wrong
        return False
    layer = pipe.transformer.x_embedder
    down, up = (tensors.get(f"transformer.x_embedder.lora_{factor}.weight") for factor in "AB")
    return (
        any(norm in key for key in tensors for norm in norms)
        or (down is not None and down.shape[1:] > (layer.in_features,))
        or (up is not None and up.shape[:1] > (layer.out_features,))
    )
