"""Settings from a file and from flags, as people write them."""

import socket
from pathlib import Path

import pytest

from hotplate import OptionError, Quantize
from hotplate.cli import main
from hotplate.serve.settings import make_config

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("HOTPLATE_API_KEY", raising=False)


@pytest.fixture
def config_from(monkeypatch):
    def run(*flags):
        configs = []
        monkeypatch.setattr("hotplate.serve.server.serve", configs.append)
        assert main(["serve", *map(str, flags)]) == 0
        return configs[0]

    return run


def test_the_example_with_flags_on_top(config_from):
    file = EXAMPLES / "serve.toml"
    config = config_from("--config", file)
    assert (config.host, config.options.keys()) == ("127.0.0.1", {"memory"})
    assert (config.models["turbo"].size, config.models["turbo"].guidance_scale) == ((512, 512), 0)
    flags = ["--model", "x=~/x", "m/y.safetensors", "--memory", "8gb", "--port=0", "--no-compile"]
    flags += ["--device=cpu", "--dtype=BF16", "--quantize=int8", "--quality-level=5"]
    config = config_from("--config", file, *flags)
    assert (list(config.models), config.port) == (["sdxl", "turbo", "x", "y"], 0)
    assert config.dtype == "bfloat16"
    named = {"memory": 8 * 10**9, "compile": False, "device": "cpu"}
    assert config.options == named | {"quantize": Quantize("int8", 5)}


def test_compile_max_and_trust_come_from_flags_or_the_file(config_from, tmp_path, capsys):
    file = tmp_path / "serve.toml"
    file.write_text('compile = "Max "\nmodels.a = {path = "x", trust-programs = true}')
    config = config_from("--config", file)
    assert config.options == {"compile": "max"}
    assert (config.trust_programs, config.models["a"].trust_programs) == (False, True)
    assert config_from("--config", file, "--no-compile").options == {"compile": False}
    config = config_from("--model=a=x", "--compile", "MAX", "--trust-programs")
    assert (config.options, config.trust_programs) == ({"compile": "max"}, True)
    assert main(["serve", "--model=a=x", "--compile=max", "--no-compile"]) == 2
    assert "not allowed with" in capsys.readouterr().err


def test_paths_are_relative_to_the_file(tmp_path):
    for folder in ("my loras", "etc/near"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "etc/serve.toml").write_text(
        'lora_dir = "~/my loras"\ncache-dir = "cache"\n[quantize]\nquality-level = 2\n'
        '[models]\na = "near"\nb = "org/name"\nc.path = "near"'
    )
    config = make_config("~/etc/serve.toml", {})
    near = str(tmp_path / "etc/near")
    assert [model.path for model in config.models.values()] == [near, "org/name", near]
    assert config.lora_dir == tmp_path / "my loras"
    assert config.options == {"cache_dir": tmp_path / "etc/cache", "quantize": Quantize("int8", 2)}


def test_values_as_people_type_them(tmp_path):
    for folder in ("my models", "odd "):
        (tmp_path / folder).mkdir()
    lines = [
        'host = " 0.0.0.0 "',
        'dtype = "torch.Float16 "',
        'variant = "fp16 "',
        'allowed-hosts = "https://Box:8000/, other.test"',
        'limits = {body = "8gb", uploads = "8 GiB", upload-pixels = "100"}',
        'quantize = {format = "FP8", cache-dir = "kept"}',
        "[models]",
        'a-1 = "my models "',
        'b = {path = "odd ", size = "1024 X 768", guidance-scale = 0}',
        'c = " org/name "',
        'd = "./gone"',
    ]
    (tmp_path / "serve.toml").write_bytes(" \r\n".join(lines).encode("utf-8-sig"))
    config = make_config(tmp_path / "serve.toml", {})
    assert (config.host, config.dtype, config.variant) == ("0.0.0.0", "float16", "fp16")
    assert config.allowed_hosts == ["box", "other.test"]
    assert (config.limits.body, config.limits.uploads) == (8 * 10**9, 8 << 30)
    assert config.options == {"quantize": Quantize("fp8", cache_dir=tmp_path / "kept")}
    assert {name: model.path for name, model in config.models.items()} == {
        "a-1": f"{tmp_path}/my models",
        "b": f"{tmp_path}/odd ",
        "c": "org/name",
        "d": f"{tmp_path}/gone",
    }
    assert config.models["b"].size == (1024, 768)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "no model to serve"),
        ('models.a = "x"\nprot = 1', "did you mean 'port'"),
        ('models.a = "x"\nmemroy = 1', "did you mean 'memory'"),
        ('models.a = "x"\nmemory = "lots"', "not an amount of memory"),
        ('models.a = "x"\nport = 70000', "port=70000"),
        ('models.a = "x"\ndtype = "half"', "fp32, bf16, fp16"),
        ('models.a = "x"\nlora_dir = "nowhere"', "does not exist"),
        ('models.a = "x"\napi_key = ""', "api_key cannot be sent"),
        ('models.a = "x"\nlimits.step = 1', "did you mean 'steps'"),
        ('models.a = "x"\nlimits.body = "5%"', "64MiB"),
        ('models.a = "x"\nquantize.level = 1', "quantize.level is not known"),
        ('models.a = "x"\n[limits]\nport = 1', "above the first"),
        ('[models]\na = "x"\nport = 1', "above the first"),
        ('[models]\na = "x"\napi_key = "sesame"', "above the first"),
        ('[models]\nsd1.5 = "x"', '"sd1.5"'),
        ('[models]\n"a\\nb" = "x"', "cannot name a model"),
        ('[[models]]\npath = "x"', 'NAME = "PATH"'),
        ('[models.a]\npath = "x"\nsize = 512', "WIDTHxHEIGHT"),
        ('models.a = "C:\\models"', "line 1"),
        ('models.a =\u00a0"x"', "no-break spaces"),
        ("models.a = \u201ex\u201d", "curly quotes"),
        ("models.a = x  # the \u201cbest\u201d", "with text in quotes"),
        ('models.a = "D:\\trained\\new"', "as a backslash makes in double quotes"),
        ("models.a = 'models\\sdxl'", "backslashes, which do not separate folders"),
        ("models.a = 'x'\ncache_dir = 'my\\cache'", "backslashes"),
        ('models.a = "\u201c/x\u201d"', "quotes as part of it"),
        ('models.a = " "', "models.a is empty"),
        ('models.a = "x"\nlora_dir = "~nobody-at-all/loras"', "cannot be reached"),
        ('models.a = "x"\nmax-batch = 1\nmax_batch = 2', "set twice"),
        ('models.a = "x"\nlimits.uploads = "lots"', "limits.uploads='lots'"),
        ('models.a = "x"\nallowed_hosts = ["*"]', "wildcards"),
        ('models.a = "x"\ncompile = "maybe"', "compile='maybe'"),
        ('models.a = "é"'.encode("cp1252"), "save it as UTF-8"),
        ('models.a = "x"'.encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_bad_file_names_its_cause(tmp_path, text, words):
    (tmp_path / "serve.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(OptionError) as caught:
        make_config(tmp_path / "serve.toml", {})
    assert words in str(caught.value) and "sesame" not in str(caught.value)


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--model=a=x", "--host=0.0.0.0"], 2, "--no-auth"),
        (["--model=a=x", "--model=a=y"], 2, "two models are named 'a'"),
        (["--config=~nobody-at-all/x"], 2, "cannot read ~nobody-at-all/x"),
        (["--model=~nobody-at-all/x", "--port=0", "--device=cpu"], 2, "~nobody-at-all/x"),
        (["--model=a=./gone", "--port=0", "--device=cpu"], 1, "'./gone' does not exist"),
        (["--model", "a=.", "b=/no/such", "--port=0", "--device=cpu"], 1, "does not exist"),
        (["--config=missing.toml"], 2, "cannot read missing.toml"),
        (["--model=a=/no/such", "--port=0", "--device=cpu"], 1, "'/no/such' does not exist"),
    ],
)
def test_a_bad_start_ends_with_one_message(capsys, flags, status, words):
    assert main(["serve", *flags]) == status
    assert words in capsys.readouterr().err.splitlines()[-1]


def test_a_port_in_use(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--model=a=x", f"--port={taken.getsockname()[1]}"]) == 1
    assert "choose another --port" in capsys.readouterr().err


def test_a_missing_extra(capsys, monkeypatch):
    monkeypatch.setattr("hotplate.cli.serve._EXTRA", ("fastapi", "not_installed"))
    assert main(["serve", "--model=a=x"]) == 1
    assert "needs not_installed; run `pip install '.[serve]'`" in capsys.readouterr().err
