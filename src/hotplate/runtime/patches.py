"""Replacing a method on one module. Its class stays as it is, and copies of it come out plain."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

from torch import nn

from hotplate.errors import HotplateError
from hotplate.torch_private import CALL_SLOT, uncompiled


class Attachment:
    """Anything that we keep among a module's attributes. Copies and pickles leave it out."""


class Patch(Attachment):
    """Stands in for a method. It does not keep its module alive, so dropping a model frees it."""

    is_transparent = True  # tells `programs` that this is no wrapper of the user's

    def __init__(self, module: nn.Module, method: str, run: Callable[..., Any]) -> None:
        self.reference = weakref.ref(module)
        self.method, self.run = method, run

    @property
    def module(self) -> nn.Module:
        if (module := self.reference()) is None:
            raise HotplateError(f"the model that {self.method} belongs to is gone; keep it alive")
        return module

    @property
    def __wrapped__(self) -> Any:
        return MethodType(getattr(type(self.module), self.method), self.module)

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__", "__self__", "__func__", "__code__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(self.module, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (getattr(type(self.module), self.method), self.module)


def call_method(method: str, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Call the method of `module`'s class, past any patch."""
    return getattr(type(module), method)(module, *args, **kwargs)


def install(module: nn.Module, patch: Patch) -> bool:
    """Set `patch` on `module`, or return False if someone else's wrapper is there.

    That wrapper stays in place: it may call ours, and its owner may remove it later.
    """
    attributes = vars(module)
    if patch.method == "__call__":
        attributes[CALL_SLOT] = patch
        return True
    attributes["__getstate__"] = Patch(module, "__getstate__", _plain_state)
    if not is_replaceable(uncompiled(attributes.get(patch.method)), module, patch.method):
        return False
    attributes[patch.method] = patch
    return True


def is_replaceable(value: Any, module: nn.Module, method: str) -> bool:
    """Whether `value` is nothing but `module`'s own method, or a patch of ours."""
    own = getattr(type(module), method)
    if isinstance(value, functools.partial):  # what a copy of an accelerated model has
        return value.func is own and value.args == (module,) and not value.keywords
    return value is None or isinstance(value, Patch) or value == MethodType(own, module)


def remove(module: nn.Module) -> None:
    """Take all our attachments off `module`."""
    for name in [name for name, value in vars(module).items() if isinstance(value, Attachment)]:
        del vars(module)[name]


@contextlib.contextmanager
def undone_on_error(model: nn.Module) -> Iterator[None]:
    """Take back the attachments that the body gives `model` and its parts, if it raises."""
    saved = [(vars(module), dict(vars(module))) for module in model.modules()]
    try:
        yield
    except BaseException:
        for attributes, before in saved:
            for name in [n for n, value in attributes.items() if isinstance(value, Attachment)]:
                if name in before:
                    attributes[name] = before[name]
                else:
                    del attributes[name]
        raise


def _plain_state(module: nn.Module) -> dict[str, Any]:
    state = call_method("__getstate__", module)
    return {name: value for name, value in state.items() if not isinstance(value, Attachment)}
