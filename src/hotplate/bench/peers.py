"""The other tools, each set up to be as fast as its documentation allows."""

import functools
import importlib.util
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from hotplate.bench.meters import weight_bytes
from hotplate.errors import HotplateError
from hotplate.hf_private import REPEATED_BLOCKS
from hotplate.torch_private import tree_map_only

_INT4_GROUP = 64  # as in hotplate's own int4


def missing(package: str) -> str | None:
    """Return why a peer from `package` cannot run, or None if it is installed."""
    is_installed = importlib.util.find_spec(package.replace("-", "_")) is not None
    return None if is_installed else f"needs {package}: pip install 'hotplate[bench]'"


def torch_compile(model: nn.Module, contender: str, device: torch.device) -> None:
    """Compile `model` in the way that the contender's name ends with."""
    _channels_last(model)
    if contender.endswith("regional"):
        compile_blocks(model)
    elif device.type == "cuda":
        mode = "max-autotune" if contender == "compile-tuned" else "reduce-overhead"
        _compile_with_cuda_graphs(model, mode)
    else:
        model.compile()


def _compile_with_cuda_graphs(model: nn.Module, mode: str) -> None:
    """Compile the forward, and copy its output out of the graph's memory.

    The next replay overwrites that memory, while a pipeline still needs the output: for guidance
    in two calls, or in a multistep scheduler. The copy is a tiny part of a step.
    """
    compiled = torch.compile(model.forward, mode=mode)

    @functools.wraps(model.forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return tree_map_only(torch.Tensor, torch.clone, compiled(*args, **kwargs))

    model.forward = forward


def compile_blocks(model: nn.Module) -> None:
    """Regional compilation: compile each repeated block, and share the code among them."""
    # Past the default limit of 8 variants, torch.compile would run the rest eagerly.
    torch.compiler.config.recompile_limit = 1000
    torch.compiler.config.accumulated_recompile_limit = 10_000
    for block in repeated_blocks(model):
        block.compile()


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """What `compile_repeated_blocks` compiles; else the innermost listed blocks that recur."""
    if listed := getattr(model, REPEATED_BLOCKS, None):
        return [module for module in model.modules() if type(module).__name__ in listed]
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    blocks = [member for members in lists for member in members if len(_layers(member)) > 1]
    innermost = [block for block in blocks if set(block.modules()) & set(blocks) == {block}]
    counts = Counter(map(type, innermost))
    if not (repeated := [block for block in innermost if counts[type(block)] > 1]):
        raise HotplateError("the model repeats no block")
    return repeated


def torchao_quantize(model: nn.Module, format: str, tune_compiler: bool = False) -> None:
    """Quantize every linear to torchao's nearest scheme. "int8-weights" keeps float activations."""
    from torchao import quantization

    kind = {
        "fp8": quantization.Float8DynamicActivationFloat8WeightConfig,
        "int8": quantization.Int8DynamicActivationInt8WeightConfig,
        "int8-weights": quantization.Int8WeightOnlyConfig,
        "int4": quantization.Int4WeightOnlyConfig,
    }[format]
    scheme: dict[str, Any] = {"granularity": quantization.PerRow()}
    if format == "int4":
        scheme = {"group_size": _INT4_GROUP}
        if missing("mslk"):  # which has the kernels of the default packing; these are torch's own
            scheme["int4_packing_format"] = "tile_packed_to_4d"
    # torchao's tuning holds for the whole process, so it is only for a row that is torchao's own.
    quantization.quantize_(model, kind(**scheme, set_inductor_config=tune_compiler))


def group_offload(model: nn.Module, device: torch.device, step: Callable[[], object]) -> None:
    """Apply diffusers' group offloading. It takes no budget, and always streams every block."""
    from diffusers.hooks import apply_group_offloading

    apply_group_offloading(
        model,
        device,
        num_blocks_per_group=1,
        use_stream=True,
        record_stream=True,
        block_modules=["decoder"],  # as for a whole VAE; it would be a single group otherwise
    )
    step()  # it learns the order of the blocks from an uncompiled pass


def cache_dit_offload(
    model: nn.Module, device: torch.device, step: Callable[[], object], budget: int
) -> None:
    """Apply cache-dit's offloading, with as many layers left resident as `budget` allows.

    It takes no budget either, so a first step with every layer offloaded measures what is left.
    """
    from cache_dit.offload import layerwise_cpu_offload

    # It pins and prefetches only modules without children, so the targets are layers, not blocks.
    layers = _layers(model)
    sizes = {name: weight_bytes(layer) for name, layer in layers.items()}

    def offload(names: list[str]) -> Callable[[], None]:
        # Layers that stay are left out rather than marked persistent: its hooks each scan every
        # target, and each breaks a compiled graph.
        for name in layers.keys() - names:
            layers[name].to(device)
        return layerwise_cpu_offload(
            model,
            module_names=names,
            onload_device=device,
            async_transfer=True,
            transfer_buckets=4,  # the default of its command line
            max_inflight_prefetch_bytes=min(8 * max(sizes.values()), budget // 4),
        ).remove

    for module in set(model.modules()) - set(layers.values()):
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            tensor.data = tensor.data.to(device)
    order: dict[str, None] = {}
    hooks = [
        layer.register_forward_pre_hook(lambda *_, name=name: order.setdefault(name))
        for name, layer in layers.items()
    ]
    remove = offload(list(layers))
    step()
    for undo in (remove, *(hook.remove for hook in hooks)):
        undo()
    spare = budget - torch.accelerator.max_memory_allocated(device)
    if spare < 0:
        raise HotplateError("the budget is too small for it, even with every layer offloaded")
    if streamed := spread({name: sizes[name] for name in [*order, *layers]}, spare):
        offload(streamed)
    else:
        model.to(device)


def spread(sizes: dict[str, int], budget: int) -> list[str]:
    """Choose the layers to stream, evenly spaced, so that the others fit in `budget`."""
    total, seen, kept, streamed = sum(sizes.values()), 0, 0, []
    for name, size in sizes.items():
        seen += size
        if (kept + size) * total <= budget * seen:
            kept += size
        else:
            streamed.append(name)
    return streamed


def _layers(model: nn.Module) -> dict[str, nn.Module]:
    kinds = nn.Linear | nn.Conv2d | nn.Conv3d
    return {name: module for name, module in model.named_modules() if isinstance(module, kinds)}


def _channels_last(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
