"""Python values as JSON and back. Types are kept, since guards tell a tuple from a list."""

import base64
import dataclasses
import enum
import json
import math
from typing import Any

import numpy as np
import safetensors.torch
import torch
from tokenizers import AddedToken, Tokenizer
from torch import nn

from hotplate.bundle import classes
from hotplate.bundle.refusals import Unsavable

Record = dict[str, Any]  # as it stands in a JSON file

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "size": torch.Size}
_MAX_TENSOR_BYTES = 1 << 20  # of an attribute, such as a scheduler's table


def is_processor(cls: type) -> bool:
    """Whether `cls` is an attention processor of diffusers. They share no base class."""
    is_model_code = cls.__module__.startswith("diffusers.models.")
    return is_model_code and "Processor" in cls.__name__ and not issubclass(cls, nn.Module)


def encode(value: Any) -> Any:
    """Return `value` as JSON data, or raise `Unsavable`."""
    value = value.item() if isinstance(value, np.generic) else value
    cls = type(value)
    if cls is float and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or cls in (bool, int, float, str):
        return value
    if cls is list:
        return list(map(encode, value))
    for tag, sequence in _SEQUENCES.items():
        if cls is sequence:
            return {tag: list(map(encode, sorted(value, key=repr) if cls is set else value))}
    if cls is dict and all(type(key) is str for key in value):
        return {"dict": encode_all(value)}
    if cls is dict:
        return {"pairs": [[encode(key), encode(each)] for key, each in value.items()]}
    if cls is torch.Tensor:
        return {"tensor": _tensor_as_text(value)}
    if cls is np.ndarray and value.dtype.kind in "biuf":
        return {"array": _tensor_as_text(torch.from_numpy(value.copy()))}
    if cls is AddedToken:
        return {"token": value.__getstate__()}
    if cls is Tokenizer:
        return {"tokenizer": tokenizer_as_text(value)}
    if cls is torch.dtype:
        return {"dtype": str(value).removeprefix("torch.")}
    if cls is torch.device:
        return {"device": str(value)}
    if is_processor(cls):
        return {"processor": [classes.name_of(cls), encode_all(vars(value))]}
    if isinstance(value, enum.Enum):
        if cls.__module__.startswith("diffusers."):
            return {"enum": [classes.name_of(cls), value.name]}
        return {"torchao": [classes.torchao_name(cls), value.name]}
    name = classes.torchao_name(cls)
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, tuple):
        fields = value._asdict()  # type: ignore[attr-defined]
    else:
        raise Unsavable(f"a {name}, which is not plain data")
    return {"torchao": [name, encode_all(fields)]}


def _tensor_as_text(tensor: torch.Tensor) -> str:
    if not tensor.is_cpu:
        raise Unsavable(f"a tensor on {tensor.device} that is no parameter or buffer")
    if tensor.nbytes > _MAX_TENSOR_BYTES:
        raise Unsavable("a tensor of over 1 MiB that is no parameter or buffer")
    return base64.b64encode(safetensors.torch.save({"": tensor.detach().contiguous()})).decode()


def tokenizer_as_text(tokenizer: Tokenizer) -> str:
    """Serialize a tokenizer without padding and truncation, which each call sets."""
    try:
        return json.dumps(json.loads(tokenizer.to_str()) | {"padding": None, "truncation": None})
    except Exception as error:  # the library has no class of errors
        raise Unsavable("a tokenizer with a step that is written in Python") from error


def encode_all(values: dict[str, Any]) -> dict[str, Any]:
    return {name: encode(value) for name, value in values.items()}


def decode(data: Any) -> Any:
    """Undo `encode`. Only allowlisted classes are constructed."""
    if isinstance(data, list):
        return list(map(decode, data))
    if not isinstance(data, dict):
        return data
    ((tag, content),) = data.items()
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](decode(content))
    match tag, content:
        case "float", _:
            return float(content)
        case "dict", _:
            return decode_all(content)
        case "pairs", _:
            return dict(decode(content))
        case "tensor" | "array", _:
            tensor = safetensors.torch.load(base64.b64decode(content))[""].clone()
            return tensor if tag == "tensor" else tensor.numpy()
        case "token", _:
            return AddedToken(**content)
        case "tokenizer", _:
            return Tokenizer.from_str(content)
        case "dtype", _ if isinstance(dtype := vars(torch).get(content), torch.dtype):
            return dtype
        case "device", _:
            return torch.device(content)
        case "enum", [name, member]:
            return classes.named(name, enum.Enum)[member]
        case "processor", [name, attributes] if is_processor(cls := classes.named(name, object)):
            processor = object.__new__(cls)
            vars(processor).update(decode_all(attributes))
            return processor
        case "torchao", [name, str(member)]:
            return classes.torchao_named(name)[member]
        case "torchao", [name, fields]:
            return classes.torchao_named(name)(**decode_all(fields))
    raise ValueError(f"it holds {data}, which is not a value that a bundle can hold")


def decode_all(data: dict[str, Any]) -> dict[str, Any]:
    return {name: decode(value) for name, value in data.items()}
