"""A real server process, through the official client."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
from PIL import Image
from served import (
    Server,
    assert_shows,
    decoded,
    difference,
    eventually,
    file_of,
    picture,
    plain_image,
)

GENERATIONS = "/v1/images/generations"
FLUX = {"family": "flux", "width": 32, "height": 48}


def test_models_and_loras_are_listed(server):
    assert [model.id for model in server.client.models.list()] == ["a", "flux/0.1", "b"]
    assert server.client.models.retrieve("flux/0.1").id == "flux/0.1"
    loras = [lora["id"] for lora in server.http("GET", "/v1/loras").json()["data"]]
    assert loras == ["damaged", "for-flux", "ink v1.5", "styles/oil"]


def test_a_seed_gives_pythons_image_on_each_checkpoint(server):
    assert difference(plain_image(), plain_image(weights=1)) > 20
    for model, weights in (("a", 0), ("b", 1), ("a", 0)):
        (item,) = server.generate(model=model, seed=7).data
        assert difference(decoded(item), plain_image(weights=weights, seed=7)) == 0


def test_the_least_request_gets_a_seed_that_repeats_it(server):
    answer = server.client.images.generate(prompt="a red fox", model="flux/0.1", quality="hd")
    assert_shows(answer.data[0], plain_image(**FLUX, seed=answer.seed))
    assert (answer.size, answer.output_format, answer.batch_size) == ("32x48", "png", 1)
    *parts, total = (answer.timings[f"{n}_s"] for n in ("queue", "run", "encode", "total"))
    assert min(parts) > 0 and sum(parts) == pytest.approx(total)


def test_every_field_reaches_the_pipeline(server):
    fields = {"negative_prompt": "blurry", "guidance_scale": 2.5, "num_inference_steps": 3}
    answer = server.generate("un renard 🦊", size=" 48X80", n=5, seed=2**64 - 2, **fields)
    assert [item.seed for item in answer.data] == [2**64 - 2, 2**64 - 1, 0, 1, 2]
    assert answer.batch_size == 4
    for item in answer.data[1::3]:
        wanted = plain_image(prompt="un renard 🦊", width=48, height=80, seed=item.seed, **fields)
        assert_shows(item, wanted)
    guided = {"negative_prompt": "blurry", "true_cfg_scale": 3}
    assert_shows(server.generate(model="flux/0.1", **guided).data[0], plain_image(**FLUX, **guided))


@pytest.mark.parametrize(("asked", "format"), [("JPG", "jpeg"), ("webp", "webp")])
def test_formats(server, asked, format):
    fine, coarse = (
        server.generate(output_format=asked, response_format="url", output_compression=quality)
        for quality in (None, 10)
    )
    assert fine.data[0].url.startswith(f"data:image/{format};base64,")
    assert decoded(fine.data[0]).format == format.upper()
    assert len(coarse.data[0].url) < len(fine.data[0].url)


def test_a_lora_holds_for_its_request_alone(server, files):
    ink, oil = files / "loras/ink v1.5.safetensors", files / "loras/styles/oil.safetensors"
    both = [{"name": "styles/oil", "scale": 0.5}, {"name": "ink v1.5", "scale": -0.25}]
    for lora, loras in (
        ({"name": "ink v1.5"}, {ink: 1.0}),
        ([{"name": "styles/oil", "scale": 0.6}], {oil: 0.6}),
        (both, {oil: 0.5, ink: -0.25}),
    ):
        wanted = plain_image(loras=loras)
        assert difference(wanted, plain_image()) > 5
        assert_shows(server.generate(lora=lora).data[0], wanted)
    assert_shows(server.generate().data[0], plain_image())
    for lora, loras in ((both, {oil: 0.5, ink: -0.25}), (both[0], {oil: 0.5})):
        edited = server.edit(file_of(picture()), lora=lora)
        assert_shows(edited.data[0], plain_image(image=picture(), loras=loras))


@pytest.mark.parametrize("name", ["damaged", "for-flux"])
def test_a_bad_lora_fails_alone(server, files, name):
    with pytest.raises(openai.BadRequestError) as caught:
        server.generate(lora=[{"name": "ink v1.5"}, {"name": name}])
    assert (caught.value.param, caught.value.code) == ("lora", "invalid_lora")
    assert name in caught.value.message and str(files) not in caught.value.message
    assert_shows(server.generate().data[0], plain_image())


def test_edits(server):
    image, mask = picture(), Image.new("L", (64, 64))
    mask.paste(255, (0, 0, 32, 64))
    cut_out = image.copy()
    cut_out.putalpha(mask.point(lambda value: 255 - value))
    edited, painted = plain_image(image=image), plain_image(image=image, mask_image=mask)
    assert difference(edited, painted) > 20
    assert_shows(server.edit([("fox.png", file_of(image))]).data[0], edited)
    assert_shows(server.edit(file_of(image), mask=file_of(cut_out)).data[0], painted)
    assert server.edit(file_of(picture(101, 67), "jpeg")).size == "96x64"
    assert server.edit(file_of(picture(101, 67), "webp"), size="32x32").size == "32x32"


@pytest.mark.parametrize(
    ("fields", "status", "param", "words"),
    [
        ({"model": "aa"}, 404, "model", "did you mean 'a'"),
        ({"model": "../b"}, 404, "model", "not served"),
        ({"lora": {"name": "../loras/damaged"}}, 404, "lora", "not served"),
        ({"lora": {"name": "styles\\oil.safetensors"}}, 404, "lora", "mean 'styles/oil'"),
        ({"lora": {"path": "ink v1.5"}}, 400, "lora", "'lora.0.path' is not known"),
        ({"lora": "ink v1.5"}, 400, "lora", '{"name"'),
        ({"lora": [{"name": "damaged"}] * 2}, 400, "lora", "twice"),
        ({"lora": [{"name": str(n)} for n in range(9)]}, 400, "lora", "at most 8"),
        ({"prompt": None}, 400, "prompt", "missing"),
        ({"prompt": "x" * 32_001}, 400, "prompt", "at most 32000"),
        ({"negative_prompt": "x" * 32_001}, 400, "negative_prompt", "at most 32000"),
        ({"n": 0}, 400, "n", "greater than or equal to 1"),
        ({"n": 11}, 400, "n", "at most 10"),
        ({"num_inference_steps": 201}, 400, "num_inference_steps", "at most 200"),
        ({"size": "4096x2048"}, 400, "size", "at most 4194304"),
        ({"size": "large"}, 400, "size", "WIDTHxHEIGHT"),
        ({"size": "61x67"}, 400, "size", "use size 64x64"),
        ({"size": "40x40", "model": "flux/0.1"}, 400, "size", "multiples of 16"),
        ({"seed": -1}, 400, "seed", "greater than or equal to 0"),
        ({"guidance_scale": float("nan")}, 400, "guidance_scale", "finite"),
        ({"guidance": 3}, 400, "guidance", "did you mean 'guidance_scale'"),
        ({"true_cfg_scale": 3}, 400, "true_cfg_scale", "takes no"),
        ({"negative_prompt": "x", "model": "flux/0.1"}, 400, "negative_prompt", "true_cfg_scale"),
        ({"image": "fox.png"}, 400, "image", "/v1/images/edits"),
        ({"stream": True}, 400, "stream", "drop stream"),
        ({"partial_images": 2}, 400, "partial_images", "not streamed"),
        ({"output_format": "webp", "size": "16384x8"}, 400, "output_format", "at most 16383"),
        ({"output_format": "svg"}, 400, "output_format", "'webp'"),
        ({"prompt": "\ud83e"}, 400, None, "not JSON"),
    ],
)
def test_refusals_have_openais_shape(server, fields, status, param, words):
    response = server.http("POST", GENERATIONS, body=json.dumps({"prompt": "a fox"} | fields))
    error = response.json()["error"]
    assert (response.status, error["param"]) == (status, param)
    assert error.keys() == {"message", "type", "param", "code"}
    assert words in error["message"] and len(error["message"]) < 250


def test_a_form_with_fields_left_empty(server):
    fields = {"prompt": "a red fox", "image": ("fox.png", file_of(picture())), "seed": 0}
    fields |= {"num_inference_steps": 4, "strength": "0.5", "partial_images": 0}
    blanks = {"mask": ("", b""), "lora": "", "model": "", "guidance_scale": ""}
    answer = server.http("POST", "/v1/images/edits", fields=fields | blanks).json()
    assert_shows(answer["data"][0], plain_image(image=picture()))


def test_bad_edits(server):
    image = file_of(picture())
    for arguments, status, words in (
        ({"image": b"a text"}, 400, "PNG, JPEG or WebP"),
        ({"image": [image, image]}, 400, "twice"),
        ({"image": image, "strength": 0.1}, 400, "none of 4 steps"),
        ({"image": image, "lora": [{"name": "x"}, {"name": "y", "scale": 1}]}, 400, "each"),
        ({"image": file_of(Image.new("1", (2001, 2000)))}, 413, "4000000 pixels"),
        ({"image": bytes(1_000_001)}, 413, "larger than"),
    ):
        with pytest.raises(openai.APIStatusError, match=words) as caught:
            server.edit(**arguments)
        assert caught.value.status_code == status


def test_bodies_and_paths_that_are_not_requests(server):
    chunks = (bytes(100_000) for _ in range(11))
    multipart = {"Content-Type": "multipart/form-data"}
    for method, path, more, status in (
        ("POST", GENERATIONS, {"body": chunks}, 413),
        ("POST", GENERATIONS, {"body": "{"}, 400),
        ("POST", GENERATIONS, {"body": "[]"}, 400),
        ("POST", "/v1/images/edits", {"json": {"prompt": "a fox"}}, 400),
        ("POST", "/v1/images/edits", {"fields": {"prompt": "a fox", "image": "fox.png"}}, 400),
        ("POST", "/v1/images/edits", {"body": "x", "headers": multipart}, 400),
        ("GET", GENERATIONS, {}, 405),
        ("POST", "/images/generations", {}, 404),
    ):
        response = server.http(method, path, **more)
        assert (response.status, response.json()["error"]["type"]) == (
            status,
            "invalid_request_error",
        )
    marked = json.dumps({"prompt": "a fox", "num_inference_steps": 1}).encode("utf-8-sig")
    assert server.http("POST", GENERATIONS, body=marked).json()["model"] == "a"


def test_other_origins_cannot_drive_a_keyless_server(server):
    def status(**headers):
        return server.http("POST", GENERATIONS, body="{}", headers=headers).status

    assert status(Origin=server.url) == 400
    assert status(Origin="http://127.0.0.1:1") == status(Origin="null") == 403
    assert status(Origin="http://other.test", Host="other.test") == 403


def test_a_full_queue_refuses_and_the_rest_are_batched_once_a_client_leaves(server):
    steps = server.metric("steps_total")
    with ThreadPoolExecutor(7) as pool:
        with server.occupied():
            models = "abababa"
            answers = [pool.submit(server.generate, model=m, seed=n) for n, m in enumerate(models)]
            eventually(lambda: server.metric("queued_images") == 7)
            with pytest.raises(openai.RateLimitError) as caught:
                server.generate()
        answers = [answer.result() for answer in answers]
    assert (caught.value.code, caught.value.response.headers["Retry-After"]) == ("queue_full", "1")
    assert server.metric("steps_total") - steps < 200
    assert [answer.batch_size for answer in answers] == [4, 3, 4, 3, 4, 3, 4]
    for seed, answer in enumerate(answers):
        assert_shows(answer.data[0], plain_image(weights=seed % 2, seed=seed))
    assert server.metric("request_seconds_count", status="499") >= 1
    assert server.metric("open_requests") == server.metric("queued_images") == 0


def test_metrics_and_the_log_hold_no_clients_text(server):
    server.generate()
    swaps, served = (server.metric(n, model="b") for n in ("swaps_total", "batch_size_count"))
    server.generate('secret"}\nhotplate: forged', model="b")
    with pytest.raises(openai.NotFoundError):
        server.generate(model="secret")
    assert server.metric("swaps_total", model="b") == swaps + 1
    assert server.metric("batch_size_count", model="b") == served + 1
    assert eventually(lambda: server.metric("device_weight_bytes", model="b")) > 1 << 20
    text = server.http("GET", "/metrics").data.decode()
    assert 'hotplate_programs_built_total{model="b"} 0' in text
    assert "secret" not in text + server.log()
    assert "200 /v1/images/generations b " in server.log()
    assert "it/s" not in server.log()


def test_a_server_with_a_key_from_its_start_to_sigterm(files, tmp_path):
    flags = [f"--model=a={files / 'a'}", "--no-compile", "--no-warm-up", "--max-batch=1"]
    with Server(tmp_path, *flags, key="sesame") as server, ThreadPoolExecutor(3) as pool:
        assert [server.http("GET", path).status for path in ("/health", "/ready")] == [200, 503]
        server.wait_until_ready()
        paths = ("/ready", "/", "/metrics", "/v1/models", "/v1/loras")
        assert [server.http("GET", path).status for path in paths] == [200, 200, 401, 401, 401]
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="guess").images.generate(prompt="a fox")
        with server.occupied():
            answers = [pool.submit(server.generate, seed=seed) for seed in range(3)]
            eventually(lambda: server.metric("queued_images") == 3)
            server.process.send_signal(signal.SIGTERM)
        for seed, answer in enumerate(answers):
            assert_shows(answer.result().data[0], plain_image(seed=seed))
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log() and "sesame" not in server.log()


@pytest.mark.slow
def test_an_idle_server_stops_whichever_thread_gets_the_signal(files, tmp_path):
    with Server(tmp_path, f"--model=a={files / 'a'}", "--no-compile", "--no-warm-up") as server:
        server.wait_until_ready()
        server.generate()
        threads = psutil.Process(server.process.pid).threads()
        os.kill(next(t.id for t in threads if t.id != server.process.pid), signal.SIGTERM)
        assert server.process.wait(30) == 0
