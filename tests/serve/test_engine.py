"""The engine in this process, where a test can watch each step and the stand-in device."""

import asyncio
import threading

import background
import diffusers
import pytest
import standin
import tiny
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from safety import with_safety_checker
from served import STEPS, assert_shows, decoded, difference, file_of, picture, plain_image

import hotplate
from hotplate.serve.batches import run_batch
from hotplate.serve.engine import Engine
from hotplate.serve.errors import ApiError
from hotplate.serve.request import checked_request


class Rig:
    """Queues requests before the worker starts, so that their order is known."""

    def __init__(self, config):
        self.config, self.engine = config, Engine(config)
        self.models = {name: self.engine.load(name) for name in config.models}
        self.tasks, self.fault = [], None

    def pipe(self, name="a"):
        return self.models[name].pipe

    def programs(self):
        reports = [report for each in self.models.values() for report in each.reports()]
        return sum(report.programs_built + report.programs_loaded for report in reports)

    def before_each_step(self, action, name="a"):
        self.pipe(name).unet.register_forward_pre_hook(lambda _, args: action(args[0]))

    def disconnect(self, *numbers):
        async def cancel():
            for number in numbers:
                self.tasks[number].cancel()
            await asyncio.wait([self.tasks[number] for number in numbers])

        asyncio.run_coroutine_threadsafe(cancel(), self.loop).result()

    def answers(self, *requests):
        return asyncio.run(self._answers(requests))

    async def _answers(self, requests):
        self.loop, worker = asyncio.get_running_loop(), self.engine.worker
        for fields in requests:
            fields = {"prompt": "a red fox", "num_inference_steps": STEPS, "seed": 0} | fields
            request, queued = checked_request(fields, self.config), len(worker._waiting)
            work = self.engine.generate(self.models[request.model], request)
            self.tasks.append(asyncio.create_task(work))
            while len(worker._waiting) == queued and not self.tasks[-1].done():
                await asyncio.sleep(0.001)
        worker.close()
        try:
            await asyncio.to_thread(worker.run)
        except hotplate.HotplateError as error:
            self.fault = error
        return await asyncio.gather(*self.tasks, return_exceptions=True)


@pytest.fixture
def rig(config_of, files):
    def start(models=None, **settings):
        models = {name: str(path) for name, path in (models or {"a": files / "a"}).items()}
        defaults = {"device": "cpu", "compile": False, "warm_up": False, "max_wait": 3600}
        return Rig(config_of(models=models, **defaults | settings))

    return start


@pytest.mark.quick("sd15")
@pytest.mark.parametrize("family", ["sd15", "sdxl", "sd3", "flux", "qwen"])
def test_a_batch_gives_each_request_its_own_image(rig, tmp_path, family):
    tiny.pipeline(family).save_pretrained(tmp_path)
    mask = Image.new("L", (32, 32))
    mask.paste(255, (0, 0, 16, 32))
    size = {"width": 32, "height": 32}
    requests, wanted = [], []
    for uploads in range(3):
        for seed, prompt in enumerate(["a fox", "a lighthouse in a storm"]):
            fields = {"prompt": prompt, "seed": seed} | ({"strength": 0.5} if uploads else {})
            fields |= {"negative_prompt": "blurry"[seed:]} if family != "flux" else {}
            pictures = [each.rotate(90 * seed) for each in (picture(32, 32), mask)][:uploads]
            files = dict(zip(("image", "mask"), map(file_of, pictures), strict=False))
            requests.append(fields | files | {"size": "32x32"})
            fields |= zip(("image", "mask_image"), pictures, strict=False)
            fields |= {} if uploads == 1 and family in ("sd15", "sdxl") else size
            wanted.append(plain_image(family, num_inference_steps=STEPS, **fields))
    for answer, image in zip(rig({"a": tmp_path}).answers(*requests), wanted, strict=True):
        assert answer["batch_size"] == 2
        assert_shows(answer["data"][0], image)


def test_requests_that_differ_do_not_share_a_call(rig):
    answers = rig(limits={"pixels": 3 * 64 * 64}).answers(
        {}, {"negative_prompt": ""}, {"guidance_scale": 2}, {"size": "32x64"}, {"n": 3, "seed": 1}
    )
    assert [answer["batch_size"] for answer in answers] == [3, 1, 1, 1, 3]
    assert_shows(answers[1]["data"][0], plain_image(negative_prompt=""))


def test_what_the_model_would_ignore_is_refused_or_reported(rig):
    ignored, blank, long = rig().answers(
        {"guidance_scale": 1, "negative_prompt": "snow"},
        {"guidance_scale": 1, "negative_prompt": ""},
        {"prompt": "x" * 75 + " in snow"},
    )
    assert (ignored.status, ignored.param) == (400, "negative_prompt")
    assert "raise guidance_scale" in ignored.message
    assert blank["warnings"] == []
    (warning,) = long["warnings"]
    assert "77 tokens" in warning and "'in snow'" in warning


def test_a_distilled_kontext_draws_the_size_asked_for_and_refuses_guidance(
    rig, config_of, tmp_path
):
    flux = tiny.pipeline("flux")
    model = flux.transformer.from_config(flux.transformer.config | {"guidance_embeds": False})
    diffusers.FluxKontextPipeline.from_pipe(flux, transformer=model).save_pretrained(tmp_path)
    running, tokens = rig({"a": tmp_path}, limits={"pixels": 64 * 64}), []
    running.pipe().transformer.x_embedder.register_forward_pre_hook(
        lambda _, args: tokens.append(args[0].shape[1])
    )
    small = {"size": "48x32", "num_inference_steps": 1}
    drawn, edited, guided = running.answers(
        small | {"guidance_scale": 0}, {"image": file_of(picture())}, small | {"guidance_scale": 5}
    )
    assert (drawn["size"], edited["size"], max(tokens)) == ("48x32", "64x64", 2 * 16)
    assert (guided.status, guided.param) == (400, "guidance_scale")
    with pytest.raises(hotplate.OptionError, match="'a' is distilled and ignores guidance_scale"):
        Rig(config_of(models={"a": {"path": str(tmp_path), "guidance_scale": 5}}, compile=False))


def test_an_image_of_another_size_is_not_sent(rig):
    running = rig()
    running.pipe().vae.decoder.register_forward_hook(lambda *call: call[2][..., :24, :])
    (answer,) = running.answers({"size": "32x32"})
    assert (answer.status, answer.param) == (400, "size") and "32x24" in answer.message


def test_an_image_that_the_safety_checker_blanks_is_not_sent(rig, tmp_path):
    with_safety_checker(tiny.pipeline("sd15")).save_pretrained(tmp_path)
    (answer,) = rig({"a": tmp_path}, warm_up=True, max_batch=1).answers({})
    assert (answer.status, answer.code) == (400, "content_policy_violation")


def test_a_failed_request_fails_alone(rig, caplog):
    running = rig()
    encode = running.pipe().encode_prompt

    def choking(prompt, **more):
        if "a bone\nforged" in prompt:
            raise RuntimeError(f"choked on {prompt}")
        return encode(prompt, **more)

    running.pipe().encode_prompt = choking
    first, failed, last = running.answers({}, {"prompt": "a bone\nforged"}, {"seed": 1})
    assert failed.status == 500 and "bone" not in failed.message
    assert "choked" in caplog.text and "\nforged" not in caplog.text
    assert_shows(first["data"][0], plain_image())
    assert_shows(last["data"][0], plain_image(seed=1))


def test_a_failed_copy_of_the_next_checkpoint_spares_the_running_one(rig, files):
    running = rig({"a": files / "a", "b": files / "b"})

    def run_out(*_):
        raise torch.OutOfMemoryError

    running.models["b"].prefetch = run_out
    for weights, answer in enumerate(running.answers({}, {"model": "b"})):
        assert_shows(answer["data"][0], plain_image(weights=weights))


def test_an_image_that_overflows_fails_alone(rig):
    running = rig()

    def overflow(sample):
        sample[1] = torch.nan

    running.before_each_step(overflow)
    good, bad = running.answers({}, {"seed": 1})
    assert (bad.status, bad.code) == (500, "not_finite")
    assert_shows(good["data"][0], plain_image())


def test_a_batch_that_does_not_fit_runs_one_by_one(rig):
    running = rig()

    def run_out(sample):
        if sample.numel() > 2 * 4 * 8 * 8:
            raise hotplate.BudgetError("too large")

    running.before_each_step(run_out)
    pair, large = running.answers({"n": 2}, {"size": "128x128"})
    assert (pair["batch_size"], large.status, large.code) == (1, 400, "out_of_memory")


@pytest.mark.parametrize(
    ("clients", "leaving", "at_step", "batches"),
    [
        (1, [0], 2, [1, 1]),
        (3, [0, 1], 1, [3, 1, 1, 1, 1]),  # the one who stays is better off starting again
        (3, [0], 3, [3, 3, 3, 3]),  # but not this near the end
        (5, [4], 1, [4, 4, 4, 4]),  # one that is still waiting
    ],
)
def test_work_stops_when_its_client_leaves(rig, clients, leaving, at_step, batches):
    running, seen = rig(), []

    def step(sample):
        seen.append(len(sample) // 2)
        if len(seen) == at_step:
            running.disconnect(*leaving)

    running.before_each_step(step)
    answers = running.answers(*[{"num_inference_steps": 4}] * clients)
    assert seen == batches
    if clients - 1 not in leaving:
        assert_shows(answers[-1]["data"][0], plain_image(num_inference_steps=4))


def test_a_lost_device_answers_everyone_and_ends_the_worker(rig, monkeypatch):
    running = rig()

    def broken(*args, **kwargs):
        monkeypatch.setattr(torch, "ones", broken)
        raise RuntimeError("an illegal memory access was encountered")

    running.before_each_step(broken)
    assert [answer.status for answer in running.answers({}, {"size": "32x32"})] == [503, 503]
    assert "has stopped working" in str(running.fault)


def test_images_are_encoded_off_the_devices_thread(rig, monkeypatch):
    running, second_began = rig(max_batch=1), threading.Event()
    steps = []
    running.before_each_step(
        lambda _: second_began.set() if steps[STEPS - 1 :] else steps.append(1)
    )
    monkeypatch.setattr("hotplate.serve.images.encode", lambda *_: second_began.wait(60))
    assert [answer["data"][0]["b64_json"] for answer in running.answers({}, {})] == [True, True]


def test_small_files_that_decode_to_large_pictures_share_a_limit(rig):
    running = rig(limits={"uploads": 5 * 64 * 64 * 4 // 2})
    edit = {"image": file_of(Image.new("1", (8, 8))), "size": "64x64", "strength": 1}
    *accepted, refused, plain = running.answers(edit | {"n": 2}, edit, edit, {})
    assert (refused.status, refused.code) == (429, "uploads_full")
    assert [len(answer["data"]) for answer in (*accepted, plain)] == [2, 1, 1]
    assert running.engine._uploads._held == 0


@pytest.mark.slow
def test_loaded_loras_are_bounded_and_the_folder_is_read_afresh(rig, tmp_path):
    running = rig(lora_dir=tmp_path, limits={"loras": 2}, max_wait=0, max_batch=1)
    plain = tiny.pipeline("sdxl")
    files = [tiny.write_lora(plain, tmp_path / f"{n}.safetensors", seed=n) for n in range(3)]
    order = [0, 1, 2, 0]
    answers = running.answers(*({"lora": {"name": str(number)}} for number in order), {})
    wanted = [plain_image(loras={file: 1.0}) for file in files] + [plain_image()]
    assert difference(wanted[0], wanted[1]) > 5
    for answer, number in zip(answers, [*order, 3], strict=True):
        assert_shows(answer["data"][0], wanted[number])
        assert answer["warnings"] == []
    assert len(running.pipe().get_list_adapters()["unet"]) == 2

    folder = running.engine._loras
    before = folder.find("1")
    tiny.write_lora(plain, files[1], rank=8)
    assert folder.find("1") != before
    files[1].unlink()
    with pytest.raises(ApiError, match="not served"):
        folder.find("1")


def test_a_lora_that_would_rewrite_the_model_is_refused(rig, files, tmp_path):
    running = rig({"a": files / "flux"}, lora_dir=tmp_path, max_wait=0)
    model, usual = running.pipe().transformer, load_file(files / "loras/for-flux.safetensors")
    norm = next(name for name, _ in model.named_parameters() if "norm_q" in name)
    rows, columns = model.x_embedder.weight.shape

    def on_the_input(width):
        down, up = torch.full((4, width), 0.1), torch.full((rows, 4), 0.1)
        return {"x_embedder.lora_A.weight": down, "x_embedder.lora_B.weight": up}

    extras = {
        "fits": on_the_input(columns),
        "wider": on_the_input(2 * columns),
        "norms": {norm: 9 * model.get_parameter(norm).detach()},
    }
    for name, extra in extras.items():
        tensors = usual | {f"transformer.{key}": tensor for key, tensor in extra.items()}
        save_file(tensors, tmp_path / f"{name}.safetensors")
    requests = [{"size": "32x32", "lora": {"name": name}} for name in extras]
    fitting, *refused, without = running.answers(*requests, {"size": "32x32"})
    flux = {"family": "flux", "width": 32, "height": 32}
    assert_shows(without["data"][0], plain_image(**flux))
    assert_shows(fitting["data"][0], plain_image(**flux, loras={tmp_path / "fits.safetensors": 1}))
    assert all(error.status == 400 and "control LoRA" in error.message for error in refused)


@pytest.mark.slow
def test_after_warming_up_no_request_builds_a_program(rig, files):
    running = rig({"a": files / "a", "b": files / "b"}, compile=True, warm_up=True)

    before, image = running.programs(), file_of(picture())
    edit = {"image": image, "strength": 1, "n": 2}
    answers = running.answers(
        {"model": "b"},
        {"n": 3, "size": "48x80"},
        {"guidance_scale": 0},
        edit,
        edit | {"mask": file_of(Image.new("L", (64, 64), 255))},
    )
    assert running.programs() == before > 0
    assert all(isinstance(answer, dict) for answer in answers)
    assert_shows(answers[0]["data"][0], plain_image(weights=1))


@pytest.mark.slow
@pytest.mark.parametrize("is_built", [False, True])
def test_in_the_background_no_request_waits_for_a_program(is_built, rig, files, tmp_path):
    running = rig({"a": files / "a"}, compile="background", warm_up=True, cache_dir=tmp_path)
    if is_built:
        background.build()
    (answer,) = running.answers({})
    assert_shows(answer["data"][0], plain_image())
    report = hotplate.report(running.pipe())
    assert bool(report.compiled_blocks) == is_built != bool(report.eager_blocks)
    assert bool(report.programs_pending) != is_built


@pytest.mark.slow
def test_warming_up_builds_the_programs_of_a_lora_on_quantized_layers(rig, files):
    quantize = {"format": "int8", "quality_level": 0, "prompts": ["a"]}
    settings = {"compile": True, "warm_up": True, "lora_dir": files / "loras"}
    running = rig({"a": files / "flux"}, quantize=quantize, **settings)
    before, small = running.programs(), {"size": "64x64"}
    assert not running.pipe().get_list_adapters()
    adapted, plain = running.answers(small | {"lora": {"name": "for-flux"}}, small)
    assert running.programs() == before > 0
    assert difference(decoded(adapted["data"][0]), decoded(plain["data"][0])) > 5


def test_a_step_cache_reaches_edits_too(rig):
    pipe = hotplate.accelerate(tiny.pipeline("sdxl"), compile=False, cache_interval=2)
    editor = hotplate.accelerate(diffusers.AutoPipelineForImage2Image.from_pipe(pipe))
    fields = {"prompt": "a red fox", "num_inference_steps": 4, "strength": 1}
    wanted = editor(**fields, image=picture(), generator=torch.Generator().manual_seed(0)).images[0]
    assert difference(wanted, plain_image(**fields, image=picture())) > 5
    _, edited = rig(cache_interval=2).answers({}, fields | {"image": file_of(picture())})
    assert_shows(edited["data"][0], wanted)


@pytest.mark.slow
@pytest.mark.parametrize(("room", "scales"), [(2.6, "000000"), (2.6, "011120"), (1.5, "000000")])
def test_the_next_checkpoint_is_copied_in_while_one_runs(rig, files, room, scales, monkeypatch):
    size = hotplate.report(hotplate.accelerate(tiny.pipeline("sdxl"), compile=False)).weight_bytes
    models = {"a": files / "a", "b": files / "b", "c": files / "a"}
    budget = int(room * size)
    in_order = {"max_wait": 0, "max_batch": 1, "lora_dir": files / "loras"}
    running = rig(models, device=standin.DEVICE, memory=budget, **in_order)
    copied = []  # the bytes that each call had to ask for itself

    def counting(calls, on_step):
        copied.append(-standin.model.uploaded_bytes)

        def not_counting(done):
            copied[-1] += standin.model.uploaded_bytes
            on_step(done)
            copied[-1] -= standin.model.uploaded_bytes

        images = run_batch(calls, not_counting)
        copied[-1] += standin.model.uploaded_bytes
        return images

    monkeypatch.setattr("hotplate.serve.worker.run_batch", counting)
    order = "abcabc"
    fields = {"size": "32x32", "num_inference_steps": 3}
    loras = [[{"name": "styles/oil", "scale": int(s)}] if int(s) else [] for s in scales]
    requests = [{"model": n, "lora": lora, **fields} for n, lora in zip(order, loras, strict=True)]
    for name, scale, answer in zip(order, scales, running.answers(*requests), strict=True):
        oil = {files / "loras/styles/oil.safetensors": float(scale)} if int(scale) else None
        arguments = {"width": 32, "height": 32, "num_inference_steps": 3, "loras": oil}
        assert_shows(answer["data"][0], plain_image(weights=int(name == "b"), **arguments))
    assert copied[0] > 0.9 * size
    assert max(copied[1:]) == 0 if room > 2 else 0 < max(copied[1:]) <= size
    factors = sum(map(bool, loras)) * (files / "loras/styles/oil.safetensors").stat().st_size
    assert standin.model.uploaded_bytes <= len(order) * size + factors
    assert standin.model.peak <= budget


def test_an_inpainting_checkpoint_only_inpaints(rig, tmp_path):
    diffusers.AutoPipelineForInpainting.from_pipe(tiny.pipeline("sd15")).save_pretrained(tmp_path)
    edit = {"image": file_of(picture()), "mask": file_of(Image.new("RGBA", (64, 64)))}
    refused, painted = rig({"a": tmp_path}, warm_up=True).answers({}, edit)
    assert refused.message == "'a' cannot do text to image; it does inpainting"
    assert painted["size"] == "64x64"


@pytest.mark.parametrize(("server", "model"), [(True, None), (False, True), (True, False)])
def test_a_models_own_trust_overrides_the_servers(server, model, config_of, monkeypatch):
    def load(path, trust_programs):
        raise hotplate.BundleError(f"trusted: {trust_programs}")

    monkeypatch.setattr("hotplate.bundle.manifest.is_in", lambda path: True)
    monkeypatch.setattr("hotplate.bundle.reader.load", load)
    models = {"a": {"path": "bundle", "trust_programs": model}}
    with pytest.raises(hotplate.BundleError, match=f"trusted: {model is not False}"):
        Rig(config_of(models=models, trust_programs=server, device="cpu"))


def test_a_video_model_is_refused_at_the_start(rig, tmp_path):
    tiny.pipeline("wan").save_pretrained(tmp_path)
    with pytest.raises(hotplate.HotplateError, match="'a' is a WanPipeline"):
        rig({"a": tmp_path})
