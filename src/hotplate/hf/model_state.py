"""What this package keeps for each accelerated model, beside the model's runner."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import nn

from hotplate.hf.casts import Casts
from hotplate.runtime.runner import ModelRunner
from hotplate.runtime.stats import Stats


class Pipeline(Protocol):
    """An accelerated pipeline, as a model that it holds sees it. `PipelineState` is one."""

    stats: Stats
    is_parked: bool

    @property
    def pipe(self) -> Any: ...

    @property
    def device(self) -> Any: ...

    def adopt(self) -> Mapping[str, ModelRunner]: ...


@dataclass
class ModelState:
    """The pipelines that hold a model, and its pending casts."""

    pipelines: weakref.WeakSet[Pipeline] = field(default_factory=weakref.WeakSet)  # that hold it
    casts: Casts = field(default_factory=Casts)


_states: weakref.WeakKeyDictionary[nn.Module, ModelState] = weakref.WeakKeyDictionary()


def model_state_of(model: nn.Module) -> ModelState:
    return _states.get(model) or _states.setdefault(model, ModelState())
