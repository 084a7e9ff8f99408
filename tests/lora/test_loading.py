"""Files as people have them, against `W + alpha / rank * up @ down`, and files that are wrong."""

import numpy as np
import pytest
import tiny
import torch
from helpers import assert_same_image, distance, pipelines
from safetensors.torch import load_file, save_file
from standin import DEVICE

import hotplate

SMALL = {"height": 32, "width": 32, "steps": 2}
KOHYA_PREFIXES = {"unet": "lora_unet_", "text_encoder": "lora_te_text_model_"}
KOHYA_LAYERS = (
    "to_q",
    "to_v",
    "to_out.0",
    "net.2",
    "proj_in",
    "conv1",
    "q_proj",
    "out_proj",
    "fc1",
)


def write_kohya(plain, file, dora):
    """Write mixed ranks and alphas, and put what they should do into `plain`'s own weights."""
    tensors, generator = {}, torch.Generator().manual_seed(0)
    for component, prefix in KOHYA_PREFIXES.items():
        modules = getattr(plain, component).named_modules()
        layers = [(name, layer) for name, layer in modules if name.endswith(KOHYA_LAYERS)]
        for index, (name, layer) in enumerate(layers):
            weight, key = layer.weight.data, prefix + name.replace(".", "_")
            rank, alpha = 1 + index % 3, 0.5 + index % 4
            ones = [1] * (weight.ndim - 2)
            down = (
                torch.randn(rank, *weight.shape[1:], generator=generator) / weight[0].numel() ** 0.5
            )
            up = 0.2 * torch.randn(len(weight), rank, *ones, generator=generator)
            tensors |= {f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up}
            if index % 5:
                tensors[f"{key}.alpha"] = torch.tensor(alpha)
            weight += (alpha / rank if index % 5 else 1) * (
                up.flatten(1) @ down.flatten(1)
            ).view_as(weight)
            if dora and index % 2:
                scale = 0.5 + torch.rand(len(weight), 1, *ones, generator=generator)
                tensors[f"{key}.dora_scale"] = scale
                weight *= scale / weight.flatten(1).norm(dim=1).view_as(scale)
    save_file(tensors, file)
    return file


@pytest.mark.quick("True-cpu")
@pytest.mark.parametrize(("dora", "device"), [(False, "cpu"), (True, "cpu"), (True, DEVICE)])
def test_kohya_files_keep_each_layers_alpha_and_dora_scale(dora, device, tmp_path):
    plain, pipe = pipelines("sd15", device=device)
    before = tiny.generate(pipe, **SMALL)
    pipe.load_lora_weights(write_kohya(plain, tmp_path / "my lora.safetensors", dora))
    assert distance(assert_same_image(plain, pipe, **SMALL), before) > 1e-2
    pipe.fuse_lora()
    assert_same_image(plain, pipe, **SMALL)


@pytest.mark.slow
def test_dora_and_convolutions_on_quantized_weights(tmp_path):
    plain, pipe = pipelines(
        "sd15", compile=False, quantize=hotplate.Quantize("int8", 0, prompts="a")
    )
    floor = distance(tiny.generate(pipe, **SMALL), before := tiny.generate(plain, **SMALL))
    pipe.load_lora_weights(write_kohya(plain, tmp_path / "lora.safetensors", dora=True))
    expected = tiny.generate(plain, **SMALL)
    assert (
        distance(tiny.generate(pipe, **SMALL), expected)
        < 2 * floor
        < distance(expected, before) / 3
    )


def test_kohyas_flux_layout_splits_dora_scales_with_the_projections(tmp_path):
    from diffusers import FluxPipeline

    from hotplate.lora.parsing import LoraFile

    key, scale = "lora_unet_double_blocks_0_img_attn_qkv", torch.rand(3 * 3072, 1)
    tensors = {f"{key}.lora_down.weight": torch.ones(2, 3072), f"{key}.dora_scale": scale}
    tensors |= {f"{key}.lora_up.weight": torch.ones(3 * 3072, 2), f"{key}.alpha": torch.tensor(8.0)}
    file = LoraFile({}, FluxPipeline.lora_state_dict)
    file.parse(tensors)
    names = [("transformer", f"transformer_blocks.0.attn.to_{each}") for each in "qkv"]
    assert torch.equal(torch.cat([file._magnitudes[name] for name in names]), scale.flatten())


@pytest.mark.slow
def test_pefts_own_dora_with_another_lora_equals_diffusers(tmp_path):
    pipes = pipelines("flux")
    file = tiny.write_lora(pipes[0], tmp_path / "lora.safetensors")
    dora = load_file(tiny.write_lora(pipes[0], tmp_path / "dora.safetensors", seed=1))
    ups = {key: up for key, up in dora.items() if "lora_B" in key}
    dora |= {
        k.replace("lora_B.weight", "lora_magnitude_vector"): 1 + up[:, 0] for k, up in ups.items()
    }
    for pipe in pipes:
        pipe.load_lora_weights(file, adapter_name="plain")
        pipe.load_lora_weights(dora, adapter_name="dora")
        pipe.set_adapters(["plain", "dora"], [0.7, 0.5])
    assert_same_image(*pipes, **SMALL)


def spoil(tensors, how):
    last = sorted(key for key in tensors if key.startswith("text_encoder") and "lora_A" in key)[-1]
    first = next(key for key in tensors if "to_q.lora_A" in key)
    if how == "shape":
        tensors[last] = torch.ones(4, 5)
    elif how == "narrow":  # which FLUX would pad with zeros
        tensors[first] = tensors[first][:, :32].contiguous()
    elif how == "stray":
        for factor in ("lora_A", "lora_B"):
            tensors[f"transformer.blocks.77.to_q.{factor}.weight"] = torch.ones(4, 4)
    elif how == "half":
        del tensors[first]
    elif how == "text half":
        del tensors[last]
    elif how == "widening":  # as a control LoRA does, which changes the config
        tensors["transformer.x_embedder.lora_A.weight"] = torch.ones(4, 128)
        tensors["transformer.x_embedder.lora_B.weight"] = torch.ones(64, 4)
        tensors |= {
            f"vae.conv.{factor}.weight": torch.ones(4, 4) for factor in ("lora_A", "lora_B")
        }
    elif how == "empty":
        tensors.clear()
    return {"shape": last, "narrow": first, "stray": "blocks.77", "half": "to_q"}.get(how, "")


def test_a_bad_file_is_refused_by_name_and_changes_nothing(tmp_path):
    pipe = hotplate.accelerate(tiny.pipeline("flux"))
    good = tiny.write_lora(pipe, tmp_path / "good.safetensors", text_encoder=True)
    bad = {tiny.write_lora(tiny.pipeline("sd15"), tmp_path / "sd15.safetensors"): "unet."}
    for how in ("shape", "narrow", "stray", "half", "text half", "widening", "empty"):
        tensors, file = load_file(good), tmp_path / f"{how}.safetensors"
        bad[file] = spoil(tensors, how)
        save_file(tensors, file)
    (tmp_path / "cut.safetensors").write_bytes(good.read_bytes()[:-99])
    bad |= {tmp_path / "cut.safetensors": "", tmp_path / "absent.safetensors": "does not exist"}

    def condition():
        modules = [*pipe.transformer.named_modules(), *pipe.text_encoder.named_modules()]
        flags = [p.requires_grad for p in pipe.transformer.parameters()]
        return modules, flags, pipe.get_list_adapters(), list(pipe.get_active_adapters())

    for _ in ("with no LoRA", "and with one"):
        image, before = tiny.generate(pipe, **SMALL), condition()
        for file, named in bad.items():
            with pytest.raises(hotplate.LoraError, match=file.name) as raised:
                pipe.load_lora_weights(file, adapter_name="bad")
            assert named in str(raised.value) and condition() == before
        assert np.array_equal(tiny.generate(pipe, **SMALL), image)
        pipe.load_lora_weights(good)
