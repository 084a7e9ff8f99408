"""`hotplate build`: write a bundle that has the programs for any batch and size."""

import argparse

import hotplate
from hotplate.cli import flags, loras
from hotplate.cli.output import CalibrationOutput
from hotplate.errors import OptionError
from hotplate.sizes import format_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser)
    loras.add_lora_flag(parser.add_argument_group("LoRAs that the bundle has active"))
    add = parser.add_argument_group("output").add_argument
    add("--output", required=True, metavar="FOLDER", help="new, empty, or a bundle to replace")
    add(
        "--programs-only",
        action="store_true",
        help="leave the weights out, for use as a read-only --cache-dir with any checkpoint",
    )
    about = "defaults are the model's own; the result serves every size"
    flags.add_size_flags(parser.add_argument_group("size to run at", about))
    flags.add_accelerate_flags(parser)
    flags.add_quantize_flags(parser)


def run(args: argparse.Namespace) -> int:
    from hotplate.bundle import atomic, manifest

    if args.programs_only and args.compile is False:
        raise OptionError("--programs-only with --no-compile would write nothing; drop one")
    folder = atomic.destination(args.output, "--output")
    options = flags.accelerate_options(args)
    files = CalibrationOutput.checked(args)
    pipe = flags.load_model(args, options["device"])

    from hotplate.hf.calling import task_pipelines
    from hotplate.hf.calling.warmup import WarmUp
    from hotplate.runtime.calls import finding_all_programs

    hotplate.accelerate(pipe, **options)
    if args.lora:
        loras.load_loras(pipe, args.lora)
    warm_up = WarmUp(task_pipelines(pipe, hotplate.accelerate), flags.typed_size(args))
    with finding_all_programs():
        image = warm_up.run_first()
        warm_up.run_variants()
        warm_up.run_vae_encoder(image)
        warm_up.run_with_lora(hotplate.report(pipe).quantized)
    hotplate.save(pipe, folder, programs_only=args.programs_only)

    print(report := hotplate.report(pipe))
    files.write(report.calibration)
    listed = manifest.read(folder)["files"]
    programs = {tuple(name.split("/")[:4]) for name in listed if manifest.is_program(name)}
    size = format_bytes(sum(file["bytes"] for file in listed.values()))
    print(f"wrote {folder} ({size}, {len(programs)} programs)")
    return 0
