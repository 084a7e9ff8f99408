"""Python values as JSON and back, with their types: a program's guards tell a tuple from a list."""

import dataclasses
import enum
import math
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import nn

from hotplate.bundle import classes

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "size": torch.Size}
_MAX_DEPTH = 6


def _is_processor(cls: type) -> bool:
    """Attention processors share no base class."""
    is_model_code = cls.__module__.startswith("diffusers.models.")
    return is_model_code and "Processor" in cls.__name__ and not issubclass(cls, nn.Module)


def encode(value: Any) -> Any:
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
    if cls is torch.dtype:
        return {"dtype": str(value).removeprefix("torch.")}
    if cls is torch.device:
        return {"device": str(value)}
    if _is_processor(cls):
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
        raise classes.Unsavable(f"a {name}, which is not plain data")
    return {"torchao": [name, encode_all(fields)]}


def encode_all(values: dict[str, Any]) -> dict[str, Any]:
    return {name: encode(value) for name, value in values.items()}


def decode(data: Any) -> Any:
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
        case "dtype", _ if isinstance(dtype := vars(torch).get(content), torch.dtype):
            return dtype
        case "device", _:
            return torch.device(content)
        case "enum", [name, member]:
            return classes.named(name, enum.Enum)[member]
        case "processor", [name, attributes] if _is_processor(cls := classes.named(name, object)):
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


def are_alike(first: Any, second: Any, depth: int = 0) -> bool:
    """Whether two values that were made apart would act the same."""
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, torch.Tensor):
        is_comparable = first.dtype == second.dtype and not (first.is_meta or second.is_meta)
        return is_comparable and torch.equal(first.cpu(), second.cpu())
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second)
    if isinstance(first, nn.Module) or depth > _MAX_DEPTH:  # a way back into the model
        return True
    if isinstance(first, FunctionType):
        return first.__code__ is second.__code__
    if isinstance(first, MethodType):
        return are_alike(first.__func__, second.__func__)
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(
            are_alike(first[key], second[key], depth + 1) for key in first
        )
    if isinstance(first, list | tuple):
        pairs = zip(first, second, strict=False)
        return len(first) == len(second) and all(are_alike(*pair, depth + 1) for pair in pairs)
    if hasattr(first, "__dict__") and not isinstance(first, type | enum.Enum):
        return are_alike(vars(first), vars(second), depth + 1)
    return bool(first == second)
