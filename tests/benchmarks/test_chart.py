from xml.etree import ElementTree

import pytest
from benching import settings

from benchmarks import chart
from hotplate.bench.results import Results, Row

SVG = "{http://www.w3.org/2000/svg}"


def saved_run(file, ratios, complete=True, threads=2):
    facts = {"denoiser": {"batch": 4}, "hardware": {"device": "a <CPU>", "threads": threads}}
    results = Results(settings(model="sd15", height=256, width=512), facts, file)
    for name, ratio in ratios.items():
        figures = {"step_s": 0.25 * ratio, "step_to_hotplate_ratio": ratio, "first_step_s": ratio}
        results.add("speed", Row(name, figures=figures, reason="wrong" if ratio < 1 else None))
    results.save(complete)
    return str(file)


def test_a_bar_is_a_tools_best_row_that_did_not_fail(tmp_path, capsys):
    ratios = {"hotplate": 1, "compile-whole": 4, "compile-tuned": 2, "ncnn": 0.1, "openvino": 3}
    run, output = saved_run(tmp_path / "run.json", ratios), tmp_path / "chart.svg"
    assert chart.main([run, "--first-step", run, "--output", str(output)]) == 0
    words = capsys.readouterr().out.replace("\N{MULTIPLICATION SIGN}", "x")
    assert words.startswith("SD 1.5 UNet step, 512x256, batch 4: hotplate 250 ms, ")
    assert "ms, OpenVINO 3.00x, torch.compile 2.00x." in words
    _, *bars = ElementTree.parse(output).iter(f"{SVG}rect")
    widths = [float(bar.get("width")) for bar in bars]
    assert [width / widths[0] for width in widths] == pytest.approx([1, 3, 2] * 2, rel=0.01)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"ratios": {"plain": 1}}, "has no step_s of hotplate"),
        ({"complete": False}, "no finished run"),
        ({"threads": 16}, "the runs differ"),
    ],
)
def test_runs_that_would_mislead_are_refused(other, message, tmp_path, capsys):
    usual, output = {"ratios": {"hotplate": 1}}, tmp_path / "chart.svg"
    runs = [saved_run(tmp_path / "a", **usual), saved_run(tmp_path / "b", **usual | other)]
    assert chart.main([*runs, "--output", str(output)]) == 1
    assert message in capsys.readouterr().err and not output.exists()
