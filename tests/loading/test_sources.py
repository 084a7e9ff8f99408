import json
import re
import shutil

import diffusers
import huggingface_hub
import numpy as np
import pytest
import tiny
import torch
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from diffusers.loaders.single_file_utils import DIFFUSERS_DEFAULT_PIPELINE_PATHS
from helpers import output_of, python
from huggingface_hub.utils import _http, httpx
from safetensors.torch import load_file, save_file

import hotplate
from hotplate import HotplateError, HotplateWarning
from hotplate.loading import default_dtype, load_pipeline

# From diffusers' names to those of the original Stable Diffusion, for the sizes of `tiny`.
UNET_NAMES = {
    r"(resnets\.\d)\.norm1": r"\1.in_layers.0",
    r"(resnets\.\d)\.conv1": r"\1.in_layers.2",
    r"(resnets\.\d)\.norm2": r"\1.out_layers.0",
    r"(resnets\.\d)\.conv2": r"\1.out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "^conv_in": "input_blocks.0.0",
    "^conv_norm_out": "out.0",
    "^conv_out": "out.2",
    **{f"down_blocks.{i}.resnets.0": f"input_blocks.{2 * i + 1}.0" for i in range(3)},
    **{f"down_blocks.{i}.attentions.0": f"input_blocks.{2 * i + 1}.1" for i in range(3)},
    **{f"down_blocks.{i}.downsamplers.0.conv": f"input_blocks.{2 * i + 2}.0.op" for i in range(2)},
    "mid_block.resnets.0": "middle_block.0",
    "mid_block.attentions.0": "middle_block.1",
    "mid_block.resnets.1": "middle_block.2",
    **{f"up_blocks.{i // 2}.resnets.{i % 2}": f"output_blocks.{i}.0" for i in range(6)},
    **{f"up_blocks.{i // 2}.attentions.{i % 2}": f"output_blocks.{i}.1" for i in range(6)},
    "up_blocks.0.upsamplers.0": "output_blocks.1.1",
    "up_blocks.1.upsamplers.0": "output_blocks.3.2",
}
VAE_NAMES = {
    "down_blocks": "down",
    **{f"up_blocks.{i}": f"up.{3 - i}" for i in range(4)},
    **{f"mid_block.resnets.{i}": f"mid.block_{i + 1}" for i in range(2)},
    "mid_block.attentions.0": "mid.attn_1",
    "resnets": "block",
    r"samplers\.0": "sample",
    "conv_shortcut": "nin_shortcut",
    "conv_norm_out": "norm_out",
    "group_norm": "norm",
    r"to_out\.0": "proj_out",
    "to_([qkv])": r"\1",
}


def original_checkpoint(pipe):
    tensors = {}
    for prefix, model, names in (
        ("model.diffusion_model", pipe.unet, UNET_NAMES),
        ("first_stage_model", pipe.vae, VAE_NAMES),
        ("cond_stage_model.transformer.text_model", pipe.text_encoder, {}),
    ):
        for name, tensor in model.state_dict().items():
            for pattern, replacement in names.items():
                name = re.sub(pattern, replacement, name)
            is_convolution = model is pipe.vae and tensor.ndim == 2
            tensors[f"{prefix}.{name}"] = tensor[..., None, None] if is_convolution else tensor
    return tensors


def load(model, variant=None):
    return load_pipeline(str(model), dtype=torch.float32, variant=variant)


@pytest.fixture
def local_configs(saved_pipeline, tmp_path, monkeypatch):
    """Stand in for the repository that holds the configuration of Stable Diffusion 1."""
    weights = shutil.ignore_patterns("*.safetensors")
    folder = shutil.copytree(saved_pipeline("sd15"), tmp_path / "configs", ignore=weights)
    source = DIFFUSERS_DEFAULT_PIPELINE_PATHS["v1"]
    monkeypatch.setitem(source, "pretrained_model_name_or_path", str(folder))


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Answer every request to the Hub with the given function, and hold nothing in its cache."""

    def answer_with(respond):
        hooks = {"request": [_http.hf_request_event_hook]}
        transport = httpx.MockTransport(respond)
        huggingface_hub.set_client_factory(
            lambda: httpx.Client(transport=transport, event_hooks=hooks)
        )

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(_http.time, "sleep", lambda seconds: None)
    yield answer_with
    huggingface_hub.set_client_factory(_http.default_client_factory)


def refusal(status, code=None):
    return lambda request: httpx.Response(status, headers={"X-Error-Code": code} if code else {})


def unreachable(request):
    raise httpx.ConnectError("no route")


def only_a_language_model(request):
    if "/api/" in request.url.path:
        files = [{"rfilename": "config.json"}]
        return httpx.Response(200, json={"id": "some/model", "sha": "0" * 40, "siblings": files})
    return refusal(404, "EntryNotFound")(request)


@pytest.mark.parametrize("suffix", ["safetensors", "ckpt"])
def test_a_single_file_gives_the_image_of_its_folder(suffix, local_configs, tmp_path):
    pipe, path = tiny.pipeline("sd15", seed=1), tmp_path / f"model.{suffix}"
    if suffix == "ckpt":
        torch.save({"state_dict": original_checkpoint(pipe)}, path)
    else:
        save_file(original_checkpoint(pipe), path)
    loaded = load(path)
    assert type(loaded) is diffusers.StableDiffusionPipeline
    np.testing.assert_allclose(tiny.generate(loaded), tiny.generate(pipe), atol=1e-4)
    assert load_pipeline(str(path), dtype=torch.float16).unet.dtype == torch.float16


def test_a_single_file_without_a_text_encoder_is_refused(local_configs, tmp_path):
    tensors = original_checkpoint(tiny.pipeline("sd15"))
    save_file({k: v for k, v in tensors.items() if "cond_" not in k}, tmp_path / "a.safetensors")
    with pytest.raises(HotplateError, match=r"CLIPTextModel.*missing.*holds every component"):
        load(tmp_path / "a.safetensors")


@pytest.fixture(scope="module")
def sd15():
    """Tests must not change it."""
    return tiny.pipeline("sd15")


@pytest.fixture
def load_tensors(local_configs, tmp_path):
    paths = (tmp_path / f"{number}.safetensors" for number in range(100))

    def run(tensors, **metadata):
        save_file({k: v for k, v in tensors.items() if v is not None}, p := next(paths), metadata)
        return load(p)

    return run


def test_a_single_file_that_does_not_fill_its_models_is_refused_by_name(sd15, load_tensors):
    unet, clip = "model.diffusion_model", "cond_stage_model.transformer.text_model"
    for change, words in (
        ({f"{unet}.out.2.bias": None}, "the unet of .* lacks 'conv_out.bias'"),
        ({f"{unet}.out.2.bias": torch.ones(3)}, "another shape for 'conv_out.bias'"),
        ({f"{clip}.final_layer_norm.bias": None}, "text_encoder .* lacks 'final_layer_norm.bias'"),
        ({f"{clip}.final_layer_norm.bias": torch.ones(3)}, r"final_layer_norm.bias.*\[3\]\); give"),
        ({"edm_vpred.sigma_max": torch.ones(1)}, "needs an EDM scheduler"),
    ):
        with pytest.raises(HotplateError, match=words):
            load_tensors(original_checkpoint(sd15) | change)


def marker(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


@pytest.mark.parametrize("style", ["scale_weight", "weight_scale"])
def test_scaled_fp8_keeps_its_scales(style, sd15, load_tensors):
    stored, meant = original_checkpoint(sd15), original_checkpoint(sd15)
    for key, weight in meant.items():
        if weight.ndim > 1 and "embed" not in key:
            layer, rows = key.removesuffix(".weight"), range(1, weight.ndim)
            most = weight.abs().amax(list(rows), keepdim=True)
            scale = (most if "attn2" in key else most.max()) / 448
            stored[key] = (weight / scale).to(torch.float8_e4m3fn)
            stored[f"{layer}.{style}"], meant[key] = scale.squeeze(), stored[key].float() * scale
            if style == "weight_scale":
                stored[f"{layer}.comfy_quant"] = marker(format="float8_e4m3fn")
                stored[f"{layer}.input_scale"] = torch.tensor(2.0)
    torch.testing.assert_close(original_checkpoint(load_tensors(stored)), meant, rtol=0, atol=0)


def test_other_quantization_in_a_single_file_is_refused_by_name(sd15, load_tensors):
    layer, tensors = "model.diffusion_model.time_embed.2", original_checkpoint(sd15)
    weight = tensors[f"{layer}.weight"]
    for extra, words in (
        ({"comfy_quant": marker(format="nvfp4")}, "nvfp4"),
        ({"comfy_quant": marker(format="float8_e4m3fn", convrot=True)}, "convrot"),
        ({"comfy_quant": torch.ones(2)}, "comfy_quant"),
        ({"weight_scale": torch.ones(4, 4)}, "weight_scale' is neither one number"),
        ({"weight_scale_inv": torch.ones(1)}, "weight_scale_inv"),
        ({"gain": torch.ones(1)}, "gain' is not understood"),
        ({"weight": weight.to(torch.int8), "weight_scale": torch.ones(1)}, "no weight in fp8"),
        ({"weight": weight.to(torch.uint8)}, "packed as torch.uint8"),
    ):
        extra = {"weight": weight.to(torch.float8_e4m3fn)} | extra
        with pytest.raises(HotplateError, match=words):
            load_tensors(tensors | {f"{layer}.{key}": value for key, value in extra.items()})
    with pytest.raises(HotplateError, match="mxfp8"):
        load_tensors(tensors, _quantization_metadata='{"layers": {"a": {"format": "mxfp8"}}}')


def test_a_single_file_is_sampled_as_it_says(sd15, load_tensors, tmp_path):
    tensors, empty = original_checkpoint(sd15), torch.empty(0)
    stated = load_tensors(tensors, **{"modelspec.prediction_type": "v"}).scheduler.config
    assert (stated.prediction_type, stated.rescale_betas_zero_snr) == ("v_prediction", False)

    # Stable Diffusion 1's own scheduler, which has no setting for a zero terminal SNR.
    index = tmp_path / "configs" / "model_index.json"
    index.write_text(index.read_text().replace("DDIMScheduler", "PNDMScheduler"))
    loaded = load_tensors(tensors | {"v_pred": empty, "ztsnr": empty.clone()})
    scheduler = diffusers.EulerDiscreteScheduler.from_config(
        sd15.scheduler.config,
        prediction_type="v_prediction",
        rescale_betas_zero_snr=True,
        timestep_spacing="trailing",
    )
    wanted = tiny.generate(type(sd15).from_pipe(sd15, scheduler=scheduler))
    assert np.abs(wanted - tiny.generate(sd15)).mean() > 0.02
    np.testing.assert_allclose(tiny.generate(loaded), wanted, atol=1e-4)


def test_a_single_file_of_flux_draws_one_image_for_one_seed(saved_pipeline, tmp_path, monkeypatch):
    pipe, source = tiny.pipeline("flux"), DIFFUSERS_DEFAULT_PIPELINE_PATHS["flux-schnell"]
    monkeypatch.setitem(source, "pretrained_model_name_or_path", str(saved_pipeline("flux")))
    # diffusers' own renaming has the full-size model's width written into it.
    for model in (pipe.transformer, pipe.vae):
        row = SINGLE_FILE_LOADABLE_CLASSES[type(model).__name__]
        monkeypatch.setitem(row, "checkpoint_mapping_fn", lambda m=model, **_: m.state_dict())
    tensors = {"double_blocks.0.img_attn.norm.key_norm.scale": torch.ones(1)}
    for prefix, model in (
        ("clip_l.transformer.text_model", pipe.text_encoder),
        ("t5xxl.transformer", pipe.text_encoder_2),
    ):
        tensors |= {f"text_encoders.{prefix}.{k}": v for k, v in model.state_dict().items()}
    del tensors["text_encoders.t5xxl.transformer.encoder.embed_tokens.weight"]  # tied to `shared`
    save_file(tensors, tmp_path / "flux.safetensors")
    loaded = load(tmp_path / "flux.safetensors")
    np.testing.assert_allclose(tiny.generate(loaded), tiny.generate(pipe), atol=1e-4)


@pytest.mark.parametrize(
    ("part", "key"), [("text_encoder", "encoder.layers.1.mlp.fc1"), ("unet", "conv_out")]
)
def test_a_folder_that_does_not_fill_its_models_is_refused_by_name(
    part, key, saved_pipeline, tmp_path
):
    folder = shutil.copytree(saved_pipeline("sd15"), tmp_path / "model")
    (file,) = (folder / part).glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    (bias,) = (name for name in tensors if name.endswith(f"{key}.bias"))

    def load_with(change):
        file.unlink()
        save_file({k: v for k, v in (tensors | change).items() if v is not None}, file)
        return load(folder)

    for change, words in (
        ({bias: None}, f"the {part} of .* lacks '{key}.bias'"),
        ({bias: torch.ones(3)}, f"{key}.bias.*; (download it again|check that)"),
        ({bias.replace(".bias", ".more.bias"): torch.ones(3)}, "more.bias', for which"),
        ({bias.replace("bias", "scale_weight"): torch.ones(1)}, "scale_weight' would be lost"),
    ):
        with pytest.raises(HotplateError, match=words):
            load_with(change)
    with pytest.warns(HotplateWarning, match="'lm_head.weight', which .* does not use"):
        load_with({"lm_head.weight": torch.ones(3)})


def test_a_tokenizer_without_its_vocabulary_is_refused(saved_pipeline, tmp_path):
    folder = shutil.copytree(saved_pipeline("sd15"), tmp_path / "model")
    (folder / "tokenizer" / "tokenizer.json").unlink()
    with pytest.raises(HotplateError, match=r"the tokenizer of .* has no vocabulary"):
        load(folder)


@pytest.mark.parametrize("command", ["generate", "build", "calibrate", "serve"])
def test_every_command_refuses_a_model_with_a_gap(command, hotplate_command, saved_ddpm, tmp_path):
    folder = shutil.copytree(saved_ddpm, tmp_path / "model")
    (file,) = folder.glob("unet/*.safetensors")
    save_file({k: v.clone() for k, v in load_file(file).items() if k != "conv_in.bias"}, file)
    flags = {"build": ["--output=a"], "calibrate": ["--quantize=int8"], "serve": ["--port=0"]}
    outcome = hotplate_command(command, "--model", folder, "--device=cpu", *flags.get(command, []))
    assert outcome.status == 1 and "lacks 'conv_in.bias'" in outcome.err


def test_a_single_file_says_which_repository_it_needs(hub, tmp_path):
    hub(refusal(403, "GatedRepo"))
    save_file(original_checkpoint(tiny.pipeline("sd15")), tmp_path / "a.safetensors")
    with pytest.raises(HotplateError, match=r"comes from '.*stable-diffusion-v1-5': it is gated"):
        load(tmp_path / "a.safetensors")


def test_files_that_are_no_checkpoint_are_refused(tmp_path):
    lora = tiny.write_lora(tiny.pipeline("sd15"), tmp_path / "lora.safetensors")
    with pytest.raises(HotplateError, match="not a LoRA"):
        load(lora)
    with pytest.raises(HotplateError, match="has no variants"):
        load(lora, "fp16")
    lora.write_bytes(lora.read_bytes()[:-100])
    with pytest.raises(HotplateError, match="is damaged"):
        load(lora)


def test_a_folder_may_start_with_a_tilde(saved_pipeline, monkeypatch):
    folder = saved_pipeline("sd15")
    monkeypatch.setenv("HOME", str(folder.parent))
    assert type(load(f"~/{folder.name}")) is diffusers.StableDiffusionPipeline


def test_variants_are_loaded_and_suggested(saved_pipeline, tmp_path):
    pipe = tiny.pipeline("sd15", seed=1)
    pipe.save_pretrained(tmp_path, variant="fp16", max_shard_size="1MB")
    assert torch.equal(load(tmp_path, "fp16").unet.conv_in.weight, pipe.unet.conv_in.weight)
    with pytest.raises(HotplateError, match=r"only variants of its weights; pass --variant fp16$"):
        load(tmp_path)
    with pytest.raises(HotplateError, match=r"no variant 'bf16'; pass --variant fp16$"):
        load(tmp_path, "bf16")
    for model in (saved_pipeline("sd15"), "google/ddpm-cifar10-32"):
        with pytest.raises(HotplateError, match=r"no variant 'fp16'; drop --variant$"):
            load(model, "fp16")


def test_a_folder_that_is_no_whole_pipeline_is_refused(saved_pipeline, tmp_path):
    folder = shutil.copytree(saved_pipeline("sd15"), tmp_path / "model")
    with pytest.raises(HotplateError, match=r"unet is not a diffusers pipeline.*model_index"):
        load(folder / "unet")
    (folder / "vae" / "diffusion_pytorch_model.safetensors").write_bytes(b"cut")
    with pytest.raises(HotplateError, match=r"vae.*files are complete"):
        load(folder)


@pytest.mark.parametrize(
    "model", ["./absent", "/absent", "a/b/c", "absent.safetensors", "a--b", "modèle"]
)
def test_a_missing_path_is_not_sought_on_the_hub(model, hub):
    hub(lambda request: pytest.fail(f"asked for {request.url}"))
    with pytest.raises(HotplateError, match="does not exist; give a Hub id"):
        load(model)


@pytest.mark.parametrize(
    ("respond", "message"),
    [
        (refusal(404, "RepoNotFound"), "no such model on the Hub; check the name"),
        (refusal(403, "GatedRepo"), "gated; accept its terms at .*/some/model"),
        (refusal(500), "status 500"),
        (unreachable, "cannot be reached"),
        (only_a_language_model, "not a diffusers pipeline"),
    ],
)
def test_the_hubs_refusal_is_explained(respond, message, hub):
    hub(respond)
    with pytest.raises(HotplateError, match=message):
        load("some/model")


def test_offline_mode_is_explained(hub, monkeypatch):
    hub(unreachable)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(HotplateError, match="HF_HUB_OFFLINE is set"):
        load("some/model")


@pytest.mark.parametrize(
    ("device", "capability", "dtype"),
    [
        ("cpu", None, torch.float32),
        ("cuda", (7, 5), torch.float16),
        ("cuda", (8, 0), torch.bfloat16),
    ],
)
def test_the_default_dtype_is_one_that_the_device_is_fast_in(
    device, capability, dtype, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert default_dtype(torch.device(device)) == dtype


def test_a_bundle_can_be_read_while_diffusers_is_imported():
    script = """
        import sys
        from hotplate import loading
        from hotplate.hf import calling
        print({"diffusers", "transformers"} & sys.modules.keys())
    """
    assert output_of(python(script, PYTHONPATH=hotplate.__path__[0] + "/..")) == "set()"


@pytest.mark.parametrize("name", ["model_index.json", "unet/config.json"])
def test_a_byte_order_mark_that_diffusers_refuses_is_named(name, saved_ddpm, tmp_path):
    file = shutil.copytree(saved_ddpm, tmp_path / "model") / name
    file.write_text(file.read_text(), "utf-8", newline="\r\n")
    assert load(tmp_path / "model").unet.config.sample_size == 8
    file.write_text(file.read_text(), "utf-8-sig")
    with pytest.raises(HotplateError, match=f"{name}.*not a valid JSON.*BOM"):
        load(tmp_path / "model")
