"""The other tools, each set up to be as fast as its documentation allows."""

import importlib.util
from collections import Counter
from collections.abc import Callable

import torch
from torch import nn

from hotplate.bench.meters import weight_bytes
from hotplate.errors import HotplateError
from hotplate.quantize.formats import GROUP


def missing(package: str) -> str | None:
    """Why a peer from `package` cannot run, unless it can."""
    is_installed = importlib.util.find_spec(package.replace("-", "_")) is not None
    return None if is_installed else f"needs {package}: pip install 'hotplate[bench]'"


def torch_compile(model: nn.Module, contender: str, device: torch.device) -> None:
    """Compile `model` in the way that the contender's name ends with."""
    _channels_last(model)
    if contender.endswith("regional"):
        compile_blocks(model)
    else:
        on_cuda = "max-autotune" if contender == "compile-tuned" else "reduce-overhead"
        model.compile(mode=on_cuda if device.type == "cuda" else None)


def compile_blocks(model: nn.Module) -> None:
    # Past the default limit of 8 variants, torch.compile would run the rest eagerly.
    torch.compiler.config.recompile_limit = 1000
    torch.compiler.config.accumulated_recompile_limit = 10_000
    for block in repeated_blocks(model):
        block.compile()


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """What `compile_repeated_blocks` compiles; else the innermost listed blocks that recur."""
    if listed := getattr(model, "_repeated_blocks", None):
        return [module for module in model.modules() if type(module).__name__ in listed]
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    blocks = [member for members in lists for member in members if len(_layers(member)) > 1]
    innermost = [block for block in blocks if set(block.modules()) & set(blocks) == {block}]
    counts = Counter(map(type, innermost))
    if not (repeated := [block for block in innermost if counts[type(block)] > 1]):
        raise HotplateError("the model repeats no block")
    return repeated


def torchao_quantize(model: nn.Module, format: str, tune_compiler: bool = False) -> None:
    """Every linear, in torchao's nearest scheme. "int8-weights" leaves activations in float."""
    from torchao import quantization

    kind = {
        "fp8": quantization.Float8DynamicActivationFloat8WeightConfig,
        "int8": quantization.Int8DynamicActivationInt8WeightConfig,
        "int8-weights": quantization.Int8WeightOnlyConfig,
        "int4": quantization.Int4WeightOnlyConfig,
    }[format]
    scales = {"group_size": GROUP} if format == "int4" else {"granularity": quantization.PerRow()}
    # torchao's tuning holds for the whole process, so it is only for a row that is torchao's own.
    quantization.quantize_(model, kind(**scales, set_inductor_config=tune_compiler))


def group_offload(model: nn.Module, device: torch.device, step: Callable[[], object]) -> None:
    """It takes no budget: with a copy stream it always moves every block, one at a time."""
    from diffusers.hooks import apply_group_offloading

    apply_group_offloading(
        model, device, num_blocks_per_group=1, use_stream=True, record_stream=True
    )
    step()  # it learns the order of the blocks from an uncompiled pass


def cache_dit_offload(
    model: nn.Module, device: torch.device, step: Callable[[], object], budget: int
) -> None:
    """It takes no budget either, so measure what a step needs and keep the layers that fit."""
    from cache_dit.offload import layerwise_cpu_offload

    # It moves only a target's own parameters, so the targets are layers and not blocks.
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
            transfer_buckets=2,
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
    room = budget - torch.accelerator.max_memory_allocated(device)
    if room < 0:
        raise HotplateError("the budget is too small for it, even with every layer offloaded")
    if streamed := spread({name: sizes[name] for name in [*order, *layers]}, room):
        offload(streamed)
    else:
        model.to(device)


def spread(sizes: dict[str, int], room: int) -> list[str]:
    """The layers to stream, evenly spaced, so that the others fit in `room`."""
    total, seen, kept, streamed = sum(sizes.values()), 0, 0, []
    for name, size in sizes.items():
        seen += size
        if (kept + size) * total <= room * seen:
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
