"""Who is fetching a weight from its module, and so whether it may be written unnoticed.

torch counts in-place operations, but not those through `.data`, numpy or DLPack, and such an alias
can come and go within one line. A tensor cannot report that without changing its class. But all
of them start from the tensor, so it is enough to know when other code than the libraries' gets it.
"""

import enum
from types import CodeType, FrameType
from typing import Any

from hotplate.hf_private import EXPAND_FOR_CONTROL_LORA
from hotplate.torch_private import LOAD_STATE, RUN_MODULE, SAVE_STATE, WEIGHTS

LIBRARIES = frozenset({"torch", "torchao", "diffusers", "transformers", "peft", "accelerate"})
# Whoever calls a library's function of such a name, it hands out no weight.
_CLOSED = frozenset(
    {"forward", "dtype", "device", "num_parameters", "requires_grad_", "extra_repr"}
    | {"set_adapter", "set_adapters", "enable_adapters", "delete_adapter"}
    | {"recurse_remove_peft_layers"}
)
UNCOUNTED = frozenset({"data", "numpy", "untyped_storage", "data_ptr", "to_dlpack"})
# These load LoRAs and go through every weight, but only read `.data` or assign to it.
_HARMLESS = frozenset({"set_peft_model_state_dict", EXPAND_FOR_CONTROL_LORA})
_GO_BETWEENS = frozenset({"contextlib", "functools"})


class Reader(enum.Enum):
    HOTPLATE = enum.auto()
    LIBRARY = enum.auto()  # keeps nothing, and writes only as torch counts
    LOAD = enum.auto()  # `load_state_dict`, which copies into the weight
    SAVE = enum.auto()  # `state_dict`, for other code
    OTHER = enum.auto()


TRUSTED = (Reader.LIBRARY, Reader.HOTPLATE)

# By id, since hashing code is slow. Holding the code keeps the id from being used again.
_known: dict[int, tuple[Reader | None, CodeType]] = {}


def reader_of(frame: FrameType | None) -> Reader:
    """A library's helper reads on behalf of its caller, so this goes up until a frame decides."""
    other = Reader.OTHER
    while frame:
        known = _known.get(id(frame.f_code))
        reader = known[0] if known else _classify(frame)
        if reader is Reader.SAVE:
            other = reader
        elif reader is not None:
            return other if reader is Reader.OTHER else reader
        frame = frame.f_back
    return other


def _classify(frame: FrameType) -> Reader | None:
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
    return reader


def is_owner_running(table: dict[str, Any], frame: FrameType | None) -> bool:
    """Whether the innermost module that is being called is the one that has `table`."""
    while frame and frame.f_code is not RUN_MODULE:
        frame = frame.f_back
    return bool(frame and any(vars(frame.f_locals["self"])[kind] is table for kind in WEIGHTS))
