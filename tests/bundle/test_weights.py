"""The mapped file as the host copy of the weights."""

import copy
import re
from pathlib import Path

import pytest
import safetensors.torch
import standin
import torch

import hotplate
from hotplate.bundle import files, reader, weight_file
from hotplate.weights import layout

BUDGET = "300KiB"


def mapped_bytes(file):
    """How much of `file` this process holds in RAM."""
    pattern = rf"{re.escape(str(file))}\n(?:.*\n)*?Rss: +(\d+) kB"
    return sum(map(int, re.findall(pattern, Path("/proc/self/smaps").read_text()))) << 10


def opened(path):
    return weight_file.WeightFile(
        files.Files(path.parent, files.listing(path.parent)).open(path.name)
    )


def test_the_safetensors_library_reads_the_weights(bundle, small):
    found = safetensors.torch.load_file(bundle[0] / "unet/weights.safetensors")
    weights = {name: tensor for name, tensor in found.items() if not name.startswith("__padding__")}
    torch.testing.assert_close(weights, dict(small.pipeline().unet.state_dict()), rtol=0, atol=0)


def test_every_kind_of_tensor_keeps_its_values_and_strides(tmp_path):
    tensors = {
        "scalar": torch.tensor(3),
        "empty": torch.ones(0, 4),
        "flags": torch.tensor([True, False, True]),
        "turned": torch.rand(3, 5).t(),
        "sliced": torch.rand(4, 6)[:, ::2],
        "image": torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "complex": torch.rand(3, dtype=torch.complex64),
        "conjugate": torch.rand(3, dtype=torch.complex64).conj(),
        "half": torch.rand(7).bfloat16(),
    }
    weight_file.write(tmp_path / "w", [tensors, {}])
    file = opened(tmp_path / "w")
    for name, tensor in tensors.items():
        torch.testing.assert_close(
            file[name], tensor, rtol=0, atol=0, check_stride=name != "sliced"
        )
    assert tensors.keys() <= safetensors.torch.load_file(tmp_path / "w").keys()


def test_each_dtype_passes_both_ways_between_us_and_the_library(tmp_path):
    data = torch.tensor([0, 1, 1] * 8, dtype=torch.uint8)
    dtypes = {*safetensors.torch._TYPES.values(), *weight_file._DTYPES.values()}
    tensors = {str(dtype): data.clone().view(dtype) for dtype in sorted(dtypes, key=str)}
    weight_file.write(tmp_path / "ours", [tensors])
    safetensors.torch.save_file(tensors, tmp_path / "theirs")
    for found in (safetensors.torch.load_file(tmp_path / "ours"), opened(tmp_path / "theirs")):
        for name, tensor in tensors.items():
            assert found[name].dtype == tensor.dtype
            assert torch.equal(found[name].view(torch.uint8), data)


def test_a_tensor_must_be_there_and_fill_its_bytes(tmp_path):
    weight_file.write(path := tmp_path / "w", [{"a": torch.ones(2), "b": torch.ones(5)}])
    path.write_bytes(path.read_bytes().replace(b'"shape":[2]', b'"shape":[3]'))
    for name, message in {"a": "do not fit its shape", "c": "has no tensor c"}.items():
        with pytest.raises(ValueError, match=message):
            opened(path)[name]


@pytest.mark.parametrize("memory", [None, BUDGET])
def test_the_file_is_the_only_host_copy(memory, bundle, small):
    folder, image = bundle
    pipe = hotplate.load(folder, memory=memory)
    addresses = [weight.data_ptr() for weight in pipe.unet.parameters()]
    assert torch.equal(small.draw(pipe), image)
    assert [weight.data_ptr() for weight in pipe.unet.parameters()] == addresses
    placement = hotplate.report(pipe).plan["unet"]
    assert placement.host == "file" and bool(placement.streamed_blocks) == bool(memory)
    if memory:
        assert mapped_bytes(folder / "unet/weights.safetensors") < placement.weight_bytes / 2


def test_an_edit_is_kept_and_never_reaches_the_file(bundle, small):
    folder, image = bundle
    plain, pipe = small.pipeline(), hotplate.load(folder, memory=BUDGET)
    before = files.listing(folder)
    small.draw(pipe)
    for each in (plain, pipe):
        block = each.unet.up_blocks[0].resnets[0]
        block.conv1.weight.data[5] += 1
        each.unet.mid_block.resnets[0].conv2.weight.detach().numpy()[7, 3, 1, 1] = 9
    for _ in range(2):
        torch.testing.assert_close(small.draw(pipe), small.draw(plain), rtol=0, atol=1e-3)
    assert not torch.allclose(small.draw(plain), image, atol=1e-2)
    torch.testing.assert_close(pipe.unet.state_dict(), plain.unet.state_dict(), rtol=0, atol=0)
    assert files.listing(folder) == before


def test_an_accelerator_is_fed_from_the_file_until_weights_are_copied_again(bundle, small):
    folder, image = bundle
    pipe = hotplate.load(folder, device=standin.DEVICE, compile=False)
    first = small.draw(pipe)
    torch.testing.assert_close(first, image, rtol=0, atol=1e-3)
    assert hotplate.report(pipe).plan["unet"].host == "file" and not standin.model.pinned_bytes
    assert torch.equal(small.draw(pipe.to("cpu")), first)
    assert hotplate.report(pipe).plan["unet"].host == "pinned memory"


def test_a_release_that_lays_weight_groups_out_differently_still_opens_it(
    bundle, small, monkeypatch
):
    monkeypatch.setattr(layout, "_BUFFER_ALIGNMENT", 1024)
    assert torch.equal(small.draw(hotplate.load(bundle[0], memory="400KiB")), bundle[1])


def test_a_process_is_not_disturbed_when_its_bundle_is_replaced(bundle, small):
    folder, image = bundle
    pipe = hotplate.load(folder, memory=BUDGET)
    hotplate.save(hotplate.accelerate(small.pipeline(seed=1), compile=False), folder)
    assert torch.equal(small.draw(pipe), image)
    assert hotplate.report(pipe).programs_built == 0
    assert not torch.equal(small.draw(hotplate.load(folder)), image)


def test_damage_that_loading_does_not_wait_for_stops_every_use(small, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "CHUNK_BYTES", 1 << 16)
    monkeypatch.setattr(reader, "CHECKED_AT_ONCE", 1 << 16)
    folder = hotplate.save(hotplate.accelerate(small.pipeline(), compile=False), tmp_path / "b")
    with (folder / "unet/weights.safetensors").open("r+b") as file:
        file.seek(-20_000, 2)
        file.write(b"\1")
    pipe = hotplate.load(folder)
    for use in (
        lambda: small.draw(pipe),
        pipe.unet.state_dict,
        lambda: copy.deepcopy(pipe),
        lambda: hotplate.save(pipe, folder),
    ):
        with pytest.raises(hotplate.BundleError, match=r"weights\.safetensors has been altered"):
            use()
