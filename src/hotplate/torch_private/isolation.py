"""Running a model unseen by the user's global hooks, and by other threads."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.utils._python_dispatch import _disable_current_modes, _pop_mode, _push_mode

without_dispatch_modes: Any = _disable_current_modes


@contextlib.contextmanager
def dispatching(mode: Any) -> Iterator[None]:
    """As `with mode`, which also sets flags that `torch.compile` reads in every thread."""
    _push_mode(mode)
    try:
        yield
    finally:
        _pop_mode()


def call_with_own_hooks(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Call `forward` and the module's plain forward hooks, but no global or backward hook."""
    output = module.forward(*args, **kwargs)
    for hook in tuple(module._forward_hooks.values()):
        replacement = hook(module, args, output)
        output = output if replacement is None else replacement
    return output


def argument_names(operation: Any) -> list[str]:
    return [argument.name for argument in operation._schema.arguments]
