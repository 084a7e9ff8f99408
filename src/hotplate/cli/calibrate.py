"""`hotplate calibrate`: choose the layers to quantize, ahead of the first image."""

import argparse

import hotplate
from hotplate.cli import flags
from hotplate.cli.output import CalibrationOutput
from hotplate.errors import HotplateError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser)
    about = "defaults are the model's own; the result serves every size"
    flags.add_size_flags(parser.add_argument_group("size to calibrate at", about))
    flags.add_accelerate_flags(parser, only_local=True)
    flags.add_quantize_flags(parser, required=True)


def run(args: argparse.Namespace) -> int:
    options = flags.accelerate_options(args)
    files = CalibrationOutput.checked(args)
    pipe = flags.load_model(args, options["device"])

    from hotplate.hf import calling

    prompt = "" if calling.takes(pipe, "prompt") else None  # calibration brings its own
    arguments = calling.call_arguments(pipe, defaults=flags.typed_size(args), prompt=prompt)
    hotplate.accelerate(pipe, **options, compile=False).set_progress_bar_config(disable=True)
    with calling.explaining_refusals(pipe):
        calling.run_to_first_step(pipe, arguments)

    report = hotplate.report(pipe)
    if not report.calibration:
        raise HotplateError(
            f"no layer of {args.model} is left to quantize; loosen --include and --exclude, "
            "or give a model whose weights are in float"
        )
    for name, calibration in report.calibration.items():
        seconds = calibration.seconds
        when = "calibrated before" if seconds is None else f"calibrated in {seconds:.1f} s"
        print(f"{name}: {calibration}\n  {when}, and kept in {calibration.file}")
    for note in report.notes:
        print(f"note: {note}")
    files.write(report.calibration)
    return 0
