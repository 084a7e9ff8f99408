"""Turning one call of a block into a graph whose weights are arguments, and its guards."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from hotplate.programs import arguments
from hotplate.programs.arguments import Uncompilable
from hotplate.programs.autotune import tolerance_of
from hotplate.programs.call import BlockCall
from hotplate.programs.failures import reason_for
from hotplate.programs.guards import Guards, size_guards
from hotplate.programs.job import Argument, CompileJob, Inputs
from hotplate.programs.replica import replicate, weight_tables
from hotplate.programs.rewrites import autotunes, recognizing, replacements, rewrite
from hotplate.programs.rewrites.cuda.candidates import Candidate, candidates
from hotplate.programs.state import State
from hotplate.torch_private import (
    OpOverload,
    Sizes,
    bound_arguments,
    size_expression,
    trace_operations,
    tree_leaves,
    version,
    writes_in_place,
)
from hotplate.weights.flatten import rebuild

_WRITES = "it writes into its inputs or weights"
# Their results depend on how long a dimension is, and torch decides that as if it were 2 or more.
_BOUNDED_BY_SIZE = {"slice", "select", "squeeze", "narrow", "split", "unbind", "unfold"}


@dataclass(frozen=True)
class Traced:
    job: CompileJob
    guards: Guards
    # "outputs": the structure of (result, changed arguments), over the inputs and then the outputs.
    # "foldings": the weights of upsamplers, which are passed as their four small kernels.
    # "packings": the weights that may be passed in a library's own layout.
    # "stacks": runs of weights that are passed as one matrix, in the place of the first.
    # "rewrites", "lost": the rewrites that the program has, and why it lacks others.
    # "rivals": the programs that await a trial against this one.
    # "tolerance": how far a right program may be from the block's own code.
    interface: dict[str, Any]
    candidates: Sequence[Candidate] = ()


class TraceFailed(Exception):
    """`guards` tell which other calls would fail in the same way."""

    def __init__(self, reason: str, guards: Guards) -> None:
        super().__init__(reason)
        self.guards = guards


class _Stateful(Uncompilable):
    def __init__(self) -> None:
        super().__init__("it keeps state between calls")


def trace(block: nn.Module, call: BlockCall, tunes: bool = True) -> Traced:
    """Leave every size open that the block allows, even a batch that is 1 today.

    `tunes` adds the rewritten graphs, on a device that holds trials.
    """
    if any(size == 1 and is_open for size, is_open in _sizes(call, open_ones=True)):
        try:
            traced = _trace(block, call, tunes, open_ones=True)
            if traced.guards.accept_sizes(call.sizes):
                return traced
        except TraceFailed:
            pass
    traced = _trace(block, call, tunes, open_ones=False)
    if not traced.guards.accept_sizes(call.sizes):
        raise TraceFailed("it is given an empty tensor", Guards.exactly(call.sizes))
    return traced


def _sizes(call: BlockCall, open_ones: bool) -> Iterator[tuple[int, bool]]:
    for index, shape in enumerate(call.shapes):
        for dim, size in enumerate(shape):
            # Any other size of 1 is most likely there to broadcast.
            may_grow = dim == 0 or (index == 0 and call.feature_map and dim > 1)
            yield size, size > 1 or (size == 1 and open_ones and may_grow)


def _trace(block: nn.Module, call: BlockCall, tunes: bool, open_ones: bool) -> Traced:
    sizes = list(enumerate(_sizes(call, open_ones)))
    examples = {f"n[{i}]": max(size, 2) for i, (size, is_open) in sizes if is_open}
    fixed = ["0 not in n", *(f"n[{i}] == {size}" for i, (size, is_open) in sizes if not is_open)]
    dims = iter([f"n[{i}]" if is_open else size for i, (size, is_open) in sizes])
    tensors = [
        Argument(dtype, tuple(next(dims) for _ in shape), call.feature_map and index == 0)
        for index, (dtype, shape) in enumerate(zip(call.dtypes, call.shapes, strict=True))
    ]
    symbols, mode, fakes = Inputs(call.device, call.weights.forms, tensors, examples).fakes()

    twin = replicate(block)
    state = State(twin)
    checkpoint = state.watch.checkpoint()
    run = _Run(twin, call, state)
    on_trial = autotunes(call.device)
    try:
        with mode, torch.inference_mode(False), torch.no_grad():
            state.refuse_opaque({})  # before its code can have any effect
            try:
                with recognizing(call.device):
                    graph = trace_operations(run, fakes, replacements(call.device), on_trial)
            finally:  # a clearer cause than the error that such a value leads to
                state.refuse_opaque(run.reads)
        if state.watch.changed():
            raise _Stateful
        _refuse_uncounted_writes(graph)
        _refuse_randomness(graph)
        _refuse_fixed_batch(fakes[len(call.weights.forms) :])
        guards = fixed + size_guards(symbols, list(_length_assumptions(graph)))
        inputs = _narrowed(
            Inputs(call.device, call.weights.forms, tensors, examples), fakes, symbols
        )
        inputs, interface = rewrite(graph, inputs, symbols)
        interface |= {"outputs": run.outputs, "tolerance": tolerance_of(graph.graph)}
        interface |= {"stacks": [], "rewrites": [], "lost": {}, "rivals": []}
        traced = Traced(CompileJob.of(graph, inputs), Guards(run.reads, guards), interface)
        if tunes and on_trial and traced.guards.accept_sizes(call.sizes):
            return _with_candidates(traced, graph, symbols, call)
        return traced
    except Uncompilable as error:
        reads = {} if isinstance(error, _Stateful) else run.reads
        raise TraceFailed(str(error), Guards(reads, [])) from error
    except Exception as error:  # whatever the block's own code does with a fake tensor
        these_sizes = Guards.exactly(call.sizes, run.reads)
        raise TraceFailed(reason_for(error, "tracing"), these_sizes) from error
    finally:
        checkpoint.restore()


def _with_candidates(
    traced: Traced, graph: fx.GraphModule, symbols: Sizes, call: BlockCall
) -> Traced:
    named = {f"n[{index}]": size for index, size in enumerate(call.sizes)}
    actual = {symbol: named[name] for symbol, name in symbols.symbols.items()}
    interface = dict(traced.interface)
    found = []
    try:
        with torch.inference_mode(False), torch.no_grad():
            found = candidates(graph, traced.job.inputs, actual)
    except Exception as error:  # the plain program is right whatever a pass has met
        interface["lost"] = {"all rewrites": reason_for(error, "rewriting")}
    return Traced(traced.job, traced.guards, interface, found)


class _Run:
    """The block as a function of flat tensors."""

    def __init__(self, twin: nn.Module, call: BlockCall, state: State) -> None:
        self._twin, self._call, self._state = twin, call, state
        self.reads: dict[str, str] = {}
        self.outputs: Any = None

    def __call__(self, *flat: torch.Tensor) -> list[torch.Tensor]:
        call, count = self._call, len(self._call.weights.forms)
        leaves, tensors = iter(flat[:count]), list(flat[count:])
        args, kwargs = arguments.unflatten(call.structure, tensors)
        own: list[torch.Tensor] = []
        arguments.flatten((args, kwargs), own)
        opened = iter(tensors[len(own) :])
        tables = weight_tables(self._twin)
        slots = [
            (tables[table], name)
            for table, _, name in (p.rpartition(":") for p in call.weights.paths)
        ]
        weights = [rebuild(wrapper, leaves, opened) for wrapper in call.weights.wrappers]
        for (table, name), weight in zip(slots, weights, strict=True):
            table[name] = weight
        given, versions = len(tensors), _conditions(flat)
        containers = dict(enumerate(args)) | kwargs
        before = {key: arguments.flatten(value, tensors) for key, value in containers.items()}

        with self._state.recording_reads() as self.reads:
            result = type(self._twin).forward(self._twin, *args, **kwargs)

        if _conditions(flat) != versions:
            raise Uncompilable(_WRITES)
        if any(t.get(name) is not w for (t, name), w in zip(slots, weights, strict=True)):
            raise _Stateful
        changed = []
        for key, value in containers.items():
            if arguments.flatten(value, list(tensors)) != before[key]:
                _refuse_nested(value)
                changed.append((key, value))
        self.outputs = json.loads(json.dumps(arguments.flatten((result, changed), tensors)))
        return tensors[given:]


def _conditions(tensors: Sequence[torch.Tensor]) -> list[tuple[int, torch.UntypedStorage]]:
    return [(version(tensor), tensor.untyped_storage()) for tensor in tensors]


def _refuse_uncounted_writes(graph: fx.GraphModule) -> None:
    """One through `.data` moves no version counter."""
    given = [node.meta.get("val") for node in graph.graph.find_nodes(op="placeholder")]
    written = [node.meta.get("val") for node in graph.graph.nodes if writes_in_place(node)]
    inputs, targets = (
        {value.untyped_storage() for value in tree_leaves(values) if torch.is_tensor(value)}
        for values in (given, written)
    )
    if inputs & targets:
        raise Uncompilable(_WRITES)


def _refuse_nested(container: Any) -> None:
    items = container.values() if isinstance(container, dict) else container
    if isinstance(container, tuple) or any(isinstance(item, list | dict) for item in items):
        raise Uncompilable("it changes a list or dict that lies inside an argument")


def _operations(graph: fx.GraphModule) -> Iterator[tuple[fx.Node, Any]]:
    return ((n, n.target) for n in graph.graph.nodes if isinstance(n.target, OpOverload))


def _refuse_randomness(graph: fx.GraphModule) -> None:
    for node, operation in _operations(graph):
        # Attention has this tag for the sake of its dropout.
        seeded = torch.Tag.nondeterministic_seeded in operation.tags
        if seeded and bound_arguments(node).get("dropout_p", 1):
            raise Uncompilable("it draws random numbers (dropout is off after .eval())")


def _refuse_fixed_batch(tensors: Sequence[torch.Tensor]) -> None:
    if tensors and tensors[0].ndim > 1:
        batch = size_expression(tensors[0].shape[0])
        if not getattr(batch, "free_symbols", None) and batch > 1:
            raise Uncompilable("its code would need a build for every batch size")


def _length_assumptions(graph: fx.GraphModule) -> Iterator[Any]:
    """`x[-2:]` has two rows for any size from 2 up, and so gets no guard against a size of 1."""
    for node, operation in _operations(graph):
        if operation.overloadpacket.__name__.split("_")[0] not in _BOUNDED_BY_SIZE:
            continue
        given = bound_arguments(node)
        if "start" in given and not given["start"] and given.get("end") in (None, 2**63 - 1):
            continue
        if given.get("index") in (0, -1):
            continue
        shape, dim = given["self"].meta["val"].shape, given.get("dim", given.get("dimension"))
        for each in range(len(shape)) if dim is None else dim if isinstance(dim, list) else [dim]:
            length = size_expression(shape[each])
            if symbols := getattr(length, "free_symbols", None):
                yield length >= length.xreplace(dict.fromkeys(symbols, 2))


def _narrowed(inputs: Inputs, fakes: Sequence[torch.Tensor], symbols: Any) -> Inputs:
    """Tell the compiler which sizes tracing found to be fixed, or equal to one another."""
    narrowed = []
    for argument, fake in zip(inputs.arguments, fakes[len(inputs.weights) :], strict=True):
        shape = []
        for name, size in zip(argument.shape, fake.shape, strict=True):
            found = size_expression(size)
            is_fixed = isinstance(found, int) or found.is_Integer
            shape.append(int(found) if is_fixed else symbols.symbols.get(found, name))
        narrowed.append(Argument(argument.dtype, tuple(shape), argument.channels_last))
    used = {size for argument in narrowed for size in argument.shape}
    examples = {name: size for name, size in inputs.examples.items() if name in used}
    return Inputs(inputs.device, inputs.weights, narrowed, examples)
