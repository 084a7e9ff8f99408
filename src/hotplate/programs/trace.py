"""Turns one call of a block into a graph whose weights are arguments, and its guards."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import fx, nn

from hotplate.programs import arguments, graph_program, operators
from hotplate.programs.agreement import tolerance_for
from hotplate.programs.call import BlockCall
from hotplate.programs.failures import Uncompilable, reason_for
from hotplate.programs.guards import Guards, size_guards
from hotplate.programs.interface import ALL_REWRITES, Interface
from hotplate.programs.job import Argument, CompileJob, Inputs
from hotplate.programs.rewrites import autotunes, recognizing, replacements, rewrite
from hotplate.programs.shadow import shadow_of, weight_tables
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

if TYPE_CHECKING:
    from hotplate.programs.rewrites.cuda.candidates import Candidate

_WRITES = "it writes into its inputs or weights"
# Their results depend on how long a dimension is, and torch decides that as if it were 2 or more.
_BOUNDED_BY_SIZE = {"slice", "select", "squeeze", "narrow", "split", "unbind", "unfold"}


@dataclass(frozen=True)
class Traced:
    """A graph that is ready to compile, and for autotuning its rewritten candidates."""

    job: CompileJob
    guards: Guards
    interface: Interface
    candidates: Sequence["Candidate"] = ()


class TraceFailed(Exception):
    """The block cannot be traced. `guards` tell which other calls would fail in the same way."""

    def __init__(self, reason: str, guards: Guards) -> None:
        super().__init__(reason)
        self.guards = guards


class _Stateful(Uncompilable):
    """A block changed its own attributes or weights while it was traced."""

    def __init__(self) -> None:
        super().__init__("it keeps state between calls")


def trace(block: nn.Module, call: BlockCall, autotune: bool = True) -> Traced:
    """Trace with every size dynamic that the block allows, even a batch that is 1 today.

    `autotune` adds the candidates, on a device that has them. Hold `fake_mode_lock` around it.
    """
    if any(size == 1 and is_open for size, is_open in _sizes(call, open_ones=True)):
        try:
            traced = _trace(block, call, autotune, open_ones=True)
            if traced.guards.accept_sizes(call.sizes):
                return traced
        except TraceFailed:
            pass
    traced = _trace(block, call, autotune, open_ones=False)
    if not traced.guards.accept_sizes(call.sizes):
        raise TraceFailed("it is given an empty tensor", Guards.exactly(call.sizes))
    return traced


def _sizes(call: BlockCall, open_ones: bool) -> Iterator[tuple[int, bool]]:
    """Yield each size of the call, and whether to trace it as dynamic."""
    for index, shape in enumerate(call.shapes):
        for dim, size in enumerate(shape):
            # Any other size of 1 is most likely there to broadcast.
            may_grow = dim == 0 or (index == 0 and call.feature_map and dim > 1)
            yield size, size > 1 or (size == 1 and open_ones and may_grow)


def _symbolic_inputs(call: BlockCall, open_ones: bool) -> tuple[Inputs, list[str]]:
    """Return the call's inputs with dynamic sizes, and the guards for the sizes that are not."""
    sizes = list(enumerate(_sizes(call, open_ones)))
    examples = {f"n[{i}]": max(size, 2) for i, (size, is_open) in sizes if is_open}
    fixed = ["0 not in n", *(f"n[{i}] == {size}" for i, (size, is_open) in sizes if not is_open)]
    dims = iter([f"n[{i}]" if is_open else size for i, (size, is_open) in sizes])
    tensors = [
        Argument(dtype, tuple(next(dims) for _ in shape), call.feature_map and index == 0)
        for index, (dtype, shape) in enumerate(zip(call.dtypes, call.shapes, strict=True))
    ]
    return Inputs(call.device, call.weights.forms, tensors, examples), fixed


def _trace(block: nn.Module, call: BlockCall, autotune: bool, open_ones: bool) -> Traced:
    inputs, fixed = _symbolic_inputs(call, open_ones)
    symbols, mode, fakes = inputs.fakes()
    shadow = shadow_of(block)
    state = State(shadow)
    snapshot = state.watch.snapshot()
    run = _FlatForward(shadow, call, state)
    has_candidates = autotunes(call.device)  # their passes look for functions that are kept whole
    try:
        with mode, torch.inference_mode(False), torch.no_grad():
            state.refuse_opaque({})  # before its code can have any effect
            try:
                with recognizing(call.device):
                    graph = trace_operations(run, fakes, replacements(call.device), has_candidates)
            finally:  # a clearer cause than the error that such a value leads to
                state.refuse_opaque(run.reads)
        if state.watch.changed():
            raise _Stateful
        _refuse_uncounted_writes(graph)
        _refuse_randomness(graph)
        _refuse_fixed_batch(fakes[len(call.weights.forms) :])
        guards = fixed + size_guards(symbols, list(_length_assumptions(graph)))
        tolerance = _tolerance_of(graph)  # of the block's own code, whatever is rewritten
        rewritten = rewrite(graph, _narrowed(inputs, fakes, symbols), symbols)
        inputs, interface = rewritten.inputs, Interface(run.outputs, tolerance, *rewritten[1:])
        interface = dataclasses.replace(interface, kernels=operators.kernels_in(graph.graph))
        job = CompileJob.of(graph, inputs, operators.modules_for(graph.graph))
        if call.device.type == "cpu" and not has_candidates:
            job = dataclasses.replace(job, script=graph_program.script_for(graph.graph))
        traced = Traced(job, Guards(run.reads, guards), interface)
        if autotune and has_candidates and traced.guards.accept_sizes(call.sizes):
            return _with_candidates(traced, graph, symbols, call)
        return traced
    except Uncompilable as error:
        reads = {} if isinstance(error, _Stateful) else run.reads
        raise TraceFailed(str(error), Guards(reads, [])) from error
    except Exception as error:  # whatever the block's own code does with a fake tensor
        these_sizes = Guards.exactly(call.sizes, run.reads)
        raise TraceFailed(reason_for(error, "tracing"), these_sizes) from error
    finally:
        snapshot.restore()


def _with_candidates(
    traced: Traced, graph: fx.GraphModule, symbols: Sizes, call: BlockCall
) -> Traced:
    """Add the rewritten forms of `graph`, or the reason why there are none."""
    # Imported here, since the passes and their kernels would slow every start.
    from hotplate.programs.rewrites.cuda.candidates import candidates

    named = {f"n[{index}]": size for index, size in enumerate(call.sizes)}
    actual = {symbol: named[name] for symbol, name in symbols.symbols.items()}
    try:
        with torch.inference_mode(False), torch.no_grad():
            found = candidates(graph, traced.job.inputs, actual)
    except Exception as error:  # the plain program is right whatever a pass has met
        lost = {ALL_REWRITES: reason_for(error, "rewriting")}
        return dataclasses.replace(traced, interface=traced.interface.with_losses(lost))
    return dataclasses.replace(traced, candidates=found)


def _tolerance_of(graph: fx.GraphModule) -> float:
    """Return the tolerance of the coarsest format in which the graph computes."""
    results = (node.meta.get("val") for node in graph.graph.nodes if node.op == "call_function")
    return tolerance_for(result.dtype for result in results if isinstance(result, torch.Tensor))


class _FlatForward:
    """A shadow's forward as a function of flat tensors: first the weights, then the arguments.

    After a call, `reads` has the attributes that it read, and `outputs` its result's structure.
    """

    def __init__(self, shadow: nn.Module, call: BlockCall, state: State) -> None:
        self._shadow, self._call, self._state = shadow, call, state
        self.reads: dict[str, str] = {}
        self.outputs: Any = None

    def __call__(self, *flat: torch.Tensor) -> list[torch.Tensor]:
        call, count = self._call, len(self._call.weights.forms)
        leaves, tensors = iter(flat[:count]), list(flat[count:])
        args, kwargs = arguments.unflatten(call.structure, tensors)
        own: list[torch.Tensor] = []
        arguments.flatten((args, kwargs), own)
        opened = iter(tensors[len(own) :])
        tables = weight_tables(self._shadow)
        slots = [
            (tables[table], name)
            for table, _, name in (p.rpartition(":") for p in call.weights.paths)
        ]
        weights = [rebuild(wrapper, leaves, opened) for wrapper in call.weights.wrappers]
        for (table, name), weight in zip(slots, weights, strict=True):
            table[name] = weight
        given, versions = len(tensors), _versions(flat)
        containers = dict(enumerate(args)) | kwargs
        before = {key: arguments.flatten(value, tensors) for key, value in containers.items()}

        with self._state.recording_reads() as self.reads:
            result = type(self._shadow).forward(self._shadow, *args, **kwargs)

        if _versions(flat) != versions:
            raise Uncompilable(_WRITES)
        if any(t.get(name) is not w for (t, name), w in zip(slots, weights, strict=True)):
            raise _Stateful
        changed = []
        for key, value in containers.items():
            if arguments.flatten(value, list(tensors)) != before[key]:
                _refuse_nested(value)
                changed.append((key, value))
        # Through JSON now, so that a value which no manifest can hold fails before it is compiled.
        self.outputs = json.loads(json.dumps(arguments.flatten((result, changed), tensors)))
        return tensors[given:]


def _versions(tensors: Sequence[torch.Tensor]) -> list[tuple[int, torch.UntypedStorage]]:
    return [(version(tensor), tensor.untyped_storage()) for tensor in tensors]


def _refuse_uncounted_writes(graph: fx.GraphModule) -> None:
    """Look for writes in the graph itself, since one through `.data` moves no version counter."""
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
    """Yield the guards that torch leaves out because it takes every size to be 2 or more.

    `x[-2:]` has two rows for any such size, and so gets no guard against a size of 1.
    """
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
