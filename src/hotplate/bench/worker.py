"""The process that runs one job: `python -m hotplate.bench.worker JOB_FILE FIGURES_FILE`."""

import json
import pickle
import sys
from pathlib import Path

import torch

from hotplate.errors import HotplateError


def main(job_file: Path, figures_file: Path) -> None:
    """Write figures as they come, so that a crash or a timeout loses only the later ones."""
    with figures_file.open("w", buffering=1) as lines, torch.no_grad():
        try:
            measurement, job = pickle.loads(job_file.read_bytes())
            if job.settings.device.type in ("cuda", "xpu"):
                torch.accelerator.set_device_index(job.settings.device)
            for figures in measurement(job):
                print(json.dumps(figures), file=lines)
        except Exception as error:
            kind = "" if isinstance(error, HotplateError) else f"{type(error).__name__}: "
            cause = str(error).strip().partition("\n")[0]
            print(json.dumps({"reason": kind + cause}), file=lines)
            raise


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
