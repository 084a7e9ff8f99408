"""Tells from the call stack who is reading a weight, and so whether it may be written unnoticed.

torch counts in-place operations, but not those through `.data`, numpy or DLPack, and such an alias
can come and go within one line. A tensor cannot report that without changing its class. But all
of them start from the tensor, so it is enough to know when code outside the libraries gets it.
"""

import enum
from types import CodeType, FrameType
from typing import Any

from hotplate.hf_private import EXPAND_FOR_CONTROL_LORA
from hotplate.torch_private import LOAD_STATE, RUN_MODULE, SAVE_STATE, WEIGHTS

LIBRARIES = frozenset({"torch", "torchao", "diffusers", "transformers", "peft", "accelerate"})
# A library's function of such a name hands no weight to its caller.
_CLOSED = frozenset(
    {"forward", "dtype", "device", "num_parameters", "requires_grad_", "extra_repr"}
    | {"set_adapter", "set_adapters", "enable_adapters", "delete_adapter"}
    | {"recurse_remove_peft_layers"}
)
# Ways to a tensor's memory through which torch counts no write.
UNCOUNTED = frozenset({"data", "numpy", "untyped_storage", "data_ptr", "to_dlpack"})
# These load LoRAs and go through every weight, but only read `.data` or assign to it.
_HARMLESS = frozenset({"set_peft_model_state_dict", EXPAND_FOR_CONTROL_LORA})
_GO_BETWEENS = frozenset({"contextlib", "functools"})


class Reader(enum.Enum):
    """The kind of code that is reading a weight."""

    HOTPLATE = enum.auto()
    LIBRARY = enum.auto()  # keeps nothing, and writes only as torch counts
    LOAD = enum.auto()  # `load_state_dict`, which copies into the weight
    SAVE = enum.auto()  # `state_dict`, for foreign code
    OTHER = enum.auto()  # foreign code, which may do anything


TRUSTED = (Reader.LIBRARY, Reader.HOTPLATE)

# By id, since hashing code is slow. Holding the code keeps the id from being used again.
_known: dict[int, tuple[Reader | None, CodeType]] = {}
library_code: set[int] = set()  # the ids of the code in `_known` that is `Reader.LIBRARY`


def reader_of(frame: FrameType | None) -> Reader:
    """Walk up the stack until a frame decides, since a library's helper reads for its caller."""
    is_saving = False
    while frame:
        known = _known.get(id(frame.f_code))
        reader = known[0] if known else _classify(frame)
        if reader is not None:
            if reader in TRUSTED or reader is Reader.LOAD:
                return reader
            if reader is Reader.OTHER:
                break
            is_saving = True
        frame = frame.f_back
    return Reader.SAVE if is_saving else Reader.OTHER


def _classify(frame: FrameType) -> Reader | None:
    """Return what the code of one frame is, or None if its caller decides."""
    code, package = frame.f_code, str(frame.f_globals.get("__name__")).partition(".")[0]
    reader = None
    if package == "hotplate":
        reader = Reader.HOTPLATE
    elif package not in LIBRARIES | _GO_BETWEENS:
        return Reader.OTHER
    elif code in (LOAD_STATE, SAVE_STATE):
        reader = Reader.LOAD if code is LOAD_STATE else Reader.SAVE
    elif code.co_filename == RUN_MODULE.co_filename and code.co_name not in _CLOSED:
        reader = None  # `Module.to` only assigns to `.data`, which shows
    elif UNCOUNTED.intersection(code.co_names) and code.co_name not in _HARMLESS:
        reader = Reader.OTHER
    elif code.co_name in _CLOSED:
        reader = Reader.LIBRARY
    _known[id(code)] = reader, code
    if reader is Reader.LIBRARY:
        library_code.add(id(code))
    return reader


def is_owner_running(table: dict[str, Any], frame: FrameType | None) -> bool:
    """Whether the innermost module that is being called is the one that has `table`."""
    while frame and frame.f_code is not RUN_MODULE:
        frame = frame.f_back
    return bool(frame and any(vars(frame.f_locals["self"])[kind] is table for kind in WEIGHTS))
