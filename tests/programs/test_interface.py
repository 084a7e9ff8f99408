"""A program's interface survives its manifest, and that of another build is never read."""

import json

from helpers import Stack, assert_same_output, model_pair

import hotplate
from hotplate.programs.disk_cache import DiskCache, EntryKind
from hotplate.programs.guards import Guards
from hotplate.programs.interface import BuiltCandidate, Convolution, Interface, Matrix, Packing


def test_an_interface_comes_back_from_json_with_its_types():
    interface = Interface(
        outputs=["tuple", ["tensor", 1], ["list"]],
        tolerance=0.01,
        convolutions=[Convolution(1, ["n[0]", "8", "n[2]", "n[3]"], 1, True)],
        packings=[Packing(2, [1, 1], [1, 1], [1, 1], 1, ["n[0]", "8", "n[2]", "n[3]"])],
        matrices=[Matrix(4, ["n[0]", "n[1]", "8"], True)],
        widenings=[1, 2],
        stacks=[[0, 3]],
        rewrites=["stacked products"],
        lost={"fused norms": "it was not faster"},
        candidates=[BuiltCandidate("candidate-0", ["fused heads"], [[0, 3]])],
        retune_at=1e9,
        toolchain="gcc",
    )
    read = Interface.from_json(json.loads(json.dumps(interface.to_json())))
    assert read == interface
    assert (read.packings[0].position, read.candidates[0].folder) == (2, "candidate-0")


class OfAnotherBuild:
    toolchain = "gcc"

    def to_json(self):
        return {"outputs": ["tensor", 1], "rivals": [], "toolchain": self.toolchain}


def test_entries_of_another_build_are_carried_along_and_never_used(tmp_path):
    cache = DiskCache(tmp_path / "cache")
    old = cache.publish(
        cache.stage(), "old target", "key", Guards({}, []), OfAnotherBuild(), EntryKind.PLAIN
    )
    plain, model = model_pair(Stack(), cache_dir=cache.folder)
    assert_same_output(plain, model)
    assert hotplate.report(model).programs_built == 1
    assert old in cache.every_entry() and cache.verify(old)
    (other := DiskCache(tmp_path / "bundle")).copy_in(old)
    assert [other.verify(entry) for entry in other.every_entry()] == [True]
