"""Break a copy of hotplate on purpose, one way at a time, and check that a test notices each.

python tests/together/mutations.py [NAME ...]
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "src" / "hotplate"


class Mutation(NamedTuple):
    file: str
    right: str
    wrong: str
    test: str  # that must fail


MUTATIONS = {
    "fuse-past-a-write": Mutation(
        "programs/rewrites/cpu/convolutions.py",
        "if not any(map(writes_in_place, graph.nodes)):",
        "if True:",
        "programs/convolution/test_blocks.py::test_what_only_looks_like_a_resnet",
    ),
    "transform-a-weight-in-bfloat16": Mutation(
        "programs/convolution/winograd.py",
        'if not cpu_rounding("matmul"):',
        "if True:",
        "programs/convolution/test_blocks.py"
        "::test_transforms_do_not_magnify_a_lower_precision_of_float32",
    ),
    "fold-a-written-upsampler": Mutation(
        "programs/rewrites/upsampling.py",
        "x is self._images[1] and is_unwritten",
        "x is self._images[1]",
        "programs/convolution/test_blocks.py::test_what_only_looks_like_a_resnet",
    ),
    "wait-for-an-upload": Mutation(
        "residency/copies.py",
        "            self.settle()\n            leaves,",
        "            leaves,",
        "residency/test_swapping.py::test_the_loop_as_people_write_it",
    ),
    "wait-before-freeing": Mutation(
        "residency/copies.py",
        "def __del__(self) -> None:\n        self.settle()",
        "def __del__(self) -> None:\n        pass",
        "residency/test_executor.py::test_every_block_is_there_when_needed_whatever_the_real_order",
    ),
    "wait-for-the-device": Mutation(
        "hf/pipeline_state.py",
        "held.enter_context(manager_for(device).lock)",
        "pass",
        "residency/test_budget.py::test_a_call_waits_for_the_device_that_has_its_shared_components",
    ),
    "pairs-within-a-sample": Mutation(
        "programs/matmul/linear.py",
        "if pairs_rows and tokens % 2 else",
        "if False else",
        "programs/matmul/test_linear.py::test_a_sample_is_safe_from_the_rest_of_its_batch",
    ),
    "seven-bit-codes": Mutation(
        "quantize/formats/int8.py",
        "lowest=0",
        "lowest=-128",
        "programs/matmul/test_blocks.py::test_int8_without_vnni",
    ),
    "bits-of-a-16-bit-float": Mutation(
        "programs/rewrites/cpu/widening.py",
        "node.target is aten.view.dtype or ",
        "",
        "programs/matmul/test_blocks.py::test_a_block_that_reads_a_floats_bits_keeps_its_format",
    ),
    "first-speed-holds": Mutation(
        "programs/matmul/speeds.py",
        "os.link(draft, file)",
        "draft.replace(file)",
        "programs/matmul/test_speeds.py::test_the_first_stored_speed_holds_for_every_process",
    ),
    "key-of-switches": Mutation(
        "programs/call.py",
        "self.feature_map, self.switches)",
        "self.feature_map)",
        "runtime/test_changes.py::test_autocast_of_a_block_that_is_still_given_float32",
    ),
    "key-of-code": Mutation(
        "programs/program.py",
        "digest(self.state.code, self.call.signature())",
        "digest(self.call.signature())",
        "runtime/test_changes.py::test_patched_code",
    ),
    "key-of-the-processor": Mutation(
        "programs/target.py",
        "else [_processor()]",
        "else []",
        "programs/test_disk_cache.py::test_another_machine_or_release_is_another_target",
    ),
    "key-of-a-calibration": Mutation(
        "quantize/quantizer.py",
        "digest(self._sources.content(weights), inputs, schemes)",
        "digest(inputs, schemes)",
        "quantize/test_pipelines.py::test_two_checkpoints_never_share_a_calibration",
    ),
    "guard-of-attributes": Mutation(
        "programs/guards.py",
        " and state.agrees_with(self.reads)",
        "",
        "programs/test_guards.py::test_an_attribute_that_was_absent_is_guarded",
    ),
    "guard-of-lengths": Mutation(
        "programs/trace.py",
        "size_guards(symbols, list(_length_assumptions(graph)))",
        "size_guards(symbols)",
        "programs/test_guards.py::test_code_that_depends_on_sizes",
    ),
    "guard-of-strides": Mutation(
        "programs/inputs.py",
        "*map(conform, tensors, self._strides)",
        "*tensors",
        "programs/test_guards.py::test_strides_alignment_and_sizes_of_one",
    ),
    "guard-of-a-graph": Mutation(
        "programs/graphs.py",
        "self._state is not self._read_state() or ",
        "",
        "programs/test_cpu_graph.py::test_changes_and_autocast_take_effect_after_recording",
    ),
    "guard-of-a-merged-lora": Mutation(
        "residency/copies.py",
        "            and self._adaptation is self.group.adaptation\n",
        "",
        "lora/test_lora.py::test_a_switch_keeps_the_captured_graph",
    ),
    "guard-of-a-derived-weight": Mutation(
        "weights/derived.py",
        "if own is None or own.state != state:",
        "if own is None:",
        "weights/test_derived.py::test_an_edit_in_mid_forward_is_followed",
    ),
    "guard-of-a-shared-form": Mutation(
        "weights/derived.py",
        " and torch.equal(self.data, _bytes_of(made))",
        "",
        "weights/test_derived.py::test_forms_that_differ_only_in_their_values_are_not_confused",
    ),
    "guard-of-a-streamed-graph": Mutation(
        "residency/executor.py",
        "self._derives = None\n        self._on_move()",
        "self._derives = None",
        "residency/backends/test_cpu.py::test_a_graph_of_streamed_blocks_follows_edits",
    ),
    "guard-of-a-mapped-lora": Mutation(
        "residency/executor.py",
        "self._on_move()\n                self.evict(group)",
        "self.evict(group)",
        "residency/backends/test_cpu.py::test_a_graph_of_streamed_blocks_follows_loras",
    ),
    "guard-of-an-early-replay": Mutation(
        "runtime/blocks/block.py",
        "graphs.expect_other_weights()",
        "pass",
        "runtime/test_conditioning.py::test_an_ip_adapters_scale_builds_nothing",
    ),
    "key-of-a-background-copy": Mutation(
        "programs/background/orders.py",
        "if copy.key != self.request.key:",
        "if False:",
        "runtime/test_background.py::test_a_copy_that_differs_builds_nothing",
    ),
    "adoption-only-between-images": Mutation(
        "programs/background/queue.py",
        "key not in self._held or ",
        "True or ",
        "runtime/test_background.py::test_a_block_that_is_first_called_after_the_build_waits_too",
    ),
    "graph-of-a-pending-block": Mutation(
        "programs/graphs.py",
        "elif not may_capture():",
        "elif False:",
        "runtime/test_background.py::test_a_graph_never_holds_a_block_that_waits_for_its_program",
    ),
    "rewind-of-generators": Mutation(
        "runtime/values.py",
        "self._effects.random_states.restore()",
        "pass",
        "runtime/test_runner.py::test_a_repeat_for_a_fallback_rewinds_generators",
    ),
    "checksum-of-a-program": Mutation(
        "programs/disk_cache.py",
        "_checksums(entry.folder) == entry.files",
        "True",
        "programs/test_disk_cache.py::test_a_damaged_entry_is_rebuilt",
    ),
    "check-of-a-shared-kernel": Mutation(
        "programs/kernel_finder.py",
        "if not has_passed and (",
        "if False and (",
        "programs/test_shared_kernel.py::test_a_wrong_kernel_is_never_used",
    ),
    "copy-of-an-input-in-a-graph-program": Mutation(
        "programs/graph_program.py",
        "if is_private and ",
        "if ",
        "programs/test_script.py::test_a_graph_program_holds_at_any_size_and_in_any_mode",
    ),
    "strides-of-a-shared-kernel": Mutation(
        "programs/shared_kernel.py",
        " or not same_order(shape, stride, dense)",
        "",
        "programs/test_shared_kernel.py::test_a_tensor_that_would_be_misread_is_refused",
    ),
    "wait-before-the-host-is-written": Mutation(
        "residency/executor.py",
        "latest.synchronize()",
        "pass",
        "residency/test_swapping.py::test_weights_may_be_edited_as_soon_as_a_call_returns",
    ),
}


def mutated(mutation):
    source = (PACKAGE / mutation.file).read_text()
    assert source.count(mutation.right) == 1, f"{mutation.file} has changed"
    return source.replace(mutation.right, mutation.wrong)


def failure_under(mutation):
    """The line of pytest's summary that names the failure, or "" if the test passes."""
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(PACKAGE, Path(folder, "hotplate"))
        (copy / mutation.file).write_text(mutated(mutation))
        command = [sys.executable, "-m", "pytest", "-qx", "--tb=no"]
        run = subprocess.run(
            [*command, f"tests/{mutation.test}"],
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": folder, "COLUMNS": "200"},
            capture_output=True,
            text=True,
        )
    assert run.returncode in (0, 1), run.stdout + run.stderr
    return next((x for x in run.stdout.splitlines() if x.startswith(("FAILED", "ERROR"))), "")


if __name__ == "__main__":
    unnoticed = 0
    for name in sys.argv[1:] or MUTATIONS:
        failure = failure_under(MUTATIONS[name])
        unnoticed += not failure
        print(f"{name}: {failure or 'NO TEST FAILS'}", flush=True)
    sys.exit(bool(unnoticed))
