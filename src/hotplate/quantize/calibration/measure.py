"""Measures the error that quantizing adds: estimated for each layer, and exact for a set.

To first order a layer's rounding error d moves the output by J d. For a random v, one backward pass
gives v·J at every layer at once, and the mean of (v·J d)² is |J d|². Each output channel of a layer
rounds on its own, so their terms are squared apart, which takes most of the variance out.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import nn

from hotplate.errors import HotplateError
from hotplate.quantize.calibration.randomness import OwnRandomness
from hotplate.quantize.calibration.recompute import Holding, checkpointed
from hotplate.quantize.formats import Scheme
from hotplate.quantize.tensor import QuantizedWeight
from hotplate.torch_private import CONV_FORWARD, dispatching, tree_map_only, without_dispatch_modes

Sample = tuple[tuple[Any, ...], dict[str, Any]]
BlockWrapper = Callable[[Callable[..., Any], Holding, Any, Any], Any]
_Forward = Callable[[str, torch.Tensor], torch.Tensor]  # takes the place of the named layer
_NUDGE = 1.25


class MeasuredModel(Protocol):
    """A float model whose blocks have their weights only while they are held."""

    module: nn.Module
    device: torch.device

    def running(
        self, wrapper: BlockWrapper | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """Run one forward pass. `wrapper(run, holding, args, kwargs)` makes each block's call."""

    def prepare_backward(self) -> None:
        """Expect the blocks in reverse order from now on."""

    def outputs(self, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
        """Call the model, and return the outputs that its user goes on with."""


@dataclass(frozen=True)
class Measurement:
    """The estimate for one layer. Calibration files store these fields by name."""

    error: float  # the relative error of the model's output with this layer alone quantized
    density: float  # operations for each element that the layer reads or writes


class ErrorMeter:
    """Measures on sample inputs how far quantizing layers moves a model's output."""

    def __init__(
        self,
        model: MeasuredModel,
        schemes: Mapping[str, Scheme],
        samples: Sequence[Sample],
        progress: Callable[[], Any] = lambda: None,
    ) -> None:
        self._model, self._schemes, self._samples = model, schemes, samples
        self._progress = progress
        self._layers = {name: model.module.get_submodule(name) for name in schemes}
        self._row_maxima: dict[str, list[torch.Tensor]] = defaultdict(list)
        self._is_random = False  # whether the model draws random numbers
        self._reference = list(self._outputs((), self._quantized, is_first=True))

    @contextlib.contextmanager
    def _running(
        self, wrapper: BlockWrapper | None = None, is_first: bool = False
    ) -> Iterator[None]:
        """Run a pass with fixed random numbers. That mode is slow, so it stays only if needed."""
        mode = OwnRandomness(0)
        with (
            dispatching(mode) if is_first or self._is_random else contextlib.nullcontext(),
            self._model.running(wrapper),
        ):
            yield
        self._is_random |= mode.has_drawn

    def _on_device(self) -> Iterator[Sample]:
        for sample in self._samples:
            yield tree_map_only(torch.Tensor, lambda t: t.to(self._model.device, copy=True), sample)
            self._progress()

    def _quantized(self, name: str, x: torch.Tensor) -> torch.Tensor:
        layer: Any = self._layers[name]
        weight = QuantizedWeight.of(layer.weight, self._schemes[name])
        if isinstance(layer, nn.Linear):
            return F.linear(x, weight, layer.bias)
        return getattr(layer, CONV_FORWARD)(x, weight, layer.bias)

    # Exact

    @torch.no_grad()
    def _outputs(
        self, names: Collection[str], forward: _Forward, is_first: bool = False
    ) -> Iterator[list[torch.Tensor]]:
        for args, kwargs in self._on_device():
            with _replaced({self._layers[n]: functools.partial(forward, n) for n in names}):
                with self._running(is_first=is_first):
                    outputs = self._model.outputs(*args, **kwargs)
                on_host = [output.float().cpu() for output in outputs]
            yield on_host

    def _mean_square(self, names: Collection[str], forward: _Forward) -> torch.Tensor:
        pairs = zip(self._reference, self._outputs(names, forward), strict=True)
        ratios = [
            _energy([a - b for a, b in zip(outputs, reference, strict=True)]) / _energy(reference)
            for reference, outputs in pairs
        ]
        return torch.stack(ratios).mean()

    def _nudged(self, name: str, x: torch.Tensor) -> torch.Tensor:
        """Run the float layer on an input of which some elements are off by their last bit."""
        layer = self._layers[name]
        return type(layer).forward(layer, x * _NUDGE / _NUDGE)

    @functools.cached_property
    def _own_rounding(self) -> torch.Tensor:
        """The squared error that any change at all causes in a bf16 model, by its own rounding.

        It can exceed a level's bound by itself, so `error` subtracts it.
        """
        if all(layer.weight.dtype != torch.bfloat16 for layer in self._layers.values()):
            return torch.zeros(())
        return self._mean_square(self._layers, self._nudged)

    def error(self, names: Collection[str]) -> float:
        """The root mean square, over the samples, of the relative error that quantizing adds."""
        if not names:
            return 0.0
        added = self._mean_square(names, self._quantized) - self._own_rounding
        return float(added.clamp(min=0).sqrt().nan_to_num(torch.inf, torch.inf))

    # Estimated

    def estimate(self, passes: int) -> dict[str, Measurement]:
        """Measure the layers that the samples reach, in about `passes` backward passes."""
        rounds = max(1, passes // len(self._samples))
        generator = torch.Generator().manual_seed(0)
        totals: dict[str, torch.Tensor] = defaultdict(lambda: torch.zeros(()))
        densities: dict[str, float] = {}
        for args, kwargs in (sample for _ in range(rounds) for sample in self._on_device()):
            squares, energy = self._probe(args, kwargs, generator, densities)
            for name, square in zip(
                squares, torch.stack(list(squares.values())).cpu(), strict=True
            ):
                totals[name] = totals[name] + square / energy
        count = rounds * len(self._samples)
        errors = {name: (total / count).sqrt().nan_to_num(1, 1) for name, total in totals.items()}
        return {name: Measurement(float(errors[name]), densities[name]) for name in errors}

    def input_ranges(self) -> dict[str, float]:
        """The median maximum of an input row, as `estimate` saw it, for layers that can use it."""
        medians = {name: torch.stack(seen).nanmedian() for name, seen in self._row_maxima.items()}
        return {name: float(median.nan_to_num(0, 0)) for name, median in medians.items()}

    def _note_range(self, name: str, x: torch.Tensor) -> None:
        if self._schemes[name].has_input_range and isinstance(self._layers[name], nn.Linear):
            maxima = x.abs().amax(-1).float()
            # A prompt's padding may be rows of zeros, and outnumber its words.
            self._row_maxima[name].append(maxima.where(maxima > 0, torch.nan).nanmedian())

    def _probe(
        self, args: Any, kwargs: Any, generator: torch.Generator, densities: dict[str, float]
    ) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
        """Run one backward pass. Return each layer's squared error, and the output's energy."""
        device = self._model.device
        # Everything that depends on this takes part in the backward pass, and no weight does.
        anchor = torch.zeros((), device=device, requires_grad=True)
        squares: dict[str, torch.Tensor] = defaultdict(lambda: torch.zeros((), device=device))

        def tapped(name: str, x: torch.Tensor) -> torch.Tensor:
            layer: Any = self._layers[name]
            y = type(layer).forward(layer, x)
            channel = y.ndim - (1 if isinstance(layer, nn.Linear) else 3)
            if not torch.is_grad_enabled():
                moved = x.numel() + layer.weight.numel() + y.numel()
                densities[name] = 2 * y.numel() * layer.weight[0].numel() / moved
                squares[name] += 0  # a layer whose output goes unused costs nothing
                self._note_range(name, x)
                return y
            with torch.no_grad():
                rounding = self._quantized(name, x) - y

            def accumulate(gradient: torch.Tensor) -> None:
                terms = (gradient.float() * rounding).movedim(channel, -1)
                by_channel = terms.flatten(1, -2).sum(1) if terms.ndim > 2 else terms
                squares[name] += by_channel.square().sum()

            y = y + anchor
            y.register_hook(accumulate)
            return y

        taps = {layer: functools.partial(tapped, name) for name, layer in self._layers.items()}
        with (
            _replaced(taps),
            torch.enable_grad(),
            torch.autograd.set_multithreading_enabled(False),
            self._running(functools.partial(checkpointed, anchor)),
        ):
            with torch.autograd.graph.save_on_cpu():
                outputs = [o for o in self._model.outputs(*args, **kwargs) if o.requires_grad]
            with without_dispatch_modes():  # these must differ from pass to pass
                noise = [torch.randn(o.shape, generator=generator, device="cpu") for o in outputs]
            probes = [each.to(o) for each, o in zip(noise, outputs, strict=True)]
            self._model.prepare_backward()
            if not all(output.isfinite().all() for output in outputs):
                raise HotplateError(
                    "the model's output is not finite in calibration; check the call's inputs, "
                    "or if float16 overflowed, load the model in bfloat16"
                )
            try:
                torch.autograd.grad(outputs, [anchor], probes, allow_unused=True)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                remedy = "calibrate with torch's own attention, and switch to another afterwards"
                if "fork-based" in str(error):  # the parent has started autograd's threads
                    remedy = "calibrate before the fork, or start processes with the 'spawn' method"
                raise HotplateError(
                    f"calibration needs a backward pass, which failed ({error}); {remedy}"
                ) from error
        return squares, _energy([output.detach().float() for output in outputs]).cpu()


def _energy(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.stack([tensor.square().sum() for tensor in tensors]).sum().clamp(min=1e-30)


@contextlib.contextmanager
def _replaced(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Give each layer another `forward` for a while."""
    try:
        for layer, forward in forwards.items():
            vars(layer)["forward"] = forward
        yield
    finally:
        for layer in forwards:
            vars(layer).pop("forward", None)
