"""Rival programs in the store, and the verdict that replaces them with one.

Programs are built before their block has inputs, and some are never called by the process that
built them. So they wait in a provisional entry, with a folder for each. The first process to hold
their trial publishes the winner, and every other takes that.
"""

import functools
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hotplate.errors import CacheError
from hotplate.programs import timing
from hotplate.programs.store import Entry, Store
from hotplate.programs.trial import Inconclusive, hold_trial

Native = Callable[[list[torch.Tensor]], list[torch.Tensor]]
PLAIN = "plain"


class Rewrites(NamedTuple):
    """What became of the rewrites that apply to a block."""

    kept: tuple[str, ...]
    lost: dict[str, str]  # name → why

    @staticmethod
    def of(interface: dict[str, Any]) -> "Rewrites":
        waiting = (name for rival in interface["rivals"] for name in rival["rewrites"])
        lost = dict.fromkeys(waiting, "the cache cannot store the verdict of a trial")
        kept = tuple(interface["rewrites"])
        return Rewrites(
            kept, {k: v for k, v in (lost | interface["lost"]).items() if k not in kept}
        )


class Evidence(NamedTuple):
    """One real call of a block."""

    tensors: Sequence[torch.Tensor]
    inputs_for: Callable[[dict[str, Any]], list[torch.Tensor]]  # given a program's interface


def plain_folder(entry: Entry) -> Path:
    return entry.folder / PLAIN if entry.is_provisional else entry.folder


def blame(lost: dict[str, str], rewrites: Sequence[str], reason: str) -> dict[str, str]:
    """A rewrite keeps the reason of the first rival that lost with it."""
    return dict.fromkeys(rewrites, reason) | lost


def settle(
    store: Store,
    entry: Entry,
    plain: Native,
    load: Callable[[Path], Native],
    evidence: Evidence,
    device: torch.device,
) -> Entry | None:
    """The entry that takes over from a provisional one. None: it stays, and its plain program runs.

    A verdict that cannot be stored is not used, since another process could reach another.
    """
    if settled := store.successor(entry):
        return settled
    try:
        staged = store.stage()
    except CacheError:
        return None
    try:
        name, interface = _judge(entry, plain, load, evidence, device)
        shutil.copytree(entry.folder / name, staged, dirs_exist_ok=True)
        settled = store.supersede(entry, staged, interface)
    except Inconclusive:  # a later process may have the memory for it
        return None
    except (OSError, CacheError):  # the disk is full, or another process has removed the rivals
        return store.successor(entry)
    except RuntimeError:  # a GPU program reads its kernels from that folder as it first runs
        if not (settled := store.successor(entry)):
            raise
    finally:
        shutil.rmtree(staged, ignore_errors=True)
    # If a rival has broken the device, say so now. Failing to load the winner would discard it.
    timing.wait(device)
    return settled


def _judge(
    entry: Entry,
    plain: Native,
    load: Callable[[Path], Native],
    evidence: Evidence,
    device: torch.device,
) -> tuple[str, dict[str, Any]]:
    """Return the winner's folder and its interface."""
    rivals = entry.interface["rivals"]
    load = functools.cache(load)

    def run(rival: dict[str, Any]) -> list[torch.Tensor]:
        return load(entry.folder / rival["folder"])(evidence.inputs_for(entry.interface | rival))

    winner, reasons = hold_trial(
        lambda: plain(evidence.inputs_for(entry.interface)),
        [functools.partial(run, rival) for rival in rivals],
        evidence.tensors,
        entry.interface["tolerance"],
        device,
    )
    lost = entry.interface["lost"]
    for index in sorted(reasons):
        lost = blame(lost, rivals[index]["rewrites"], reasons[index])
    kept = {"folder": PLAIN} if winner is None else dict(rivals[winner])
    return kept.pop("folder"), entry.interface | kept | {"rivals": [], "lost": lost}
