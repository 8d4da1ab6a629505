"""What a reader of a profile must know about how it was taken."""

from collections.abc import Iterator, Mapping, Sequence

from hotlap.knobs.base import Role
from hotlap.profiling.capture import Capture
from hotlap.profiling.sites import Site
from hotlap.profiling.trace import TRACE
from hotlap.recipe import Value
from hotlap.report.text import plural
from hotlap.results.profile import Operator
from hotlap.runners.stepper import Stepper
from hotlap.scripts.script_runner import ScriptRunner


def of_script(runner: Stepper) -> Iterator[str]:
    if isinstance(runner, ScriptRunner):
        yield from runner.guesses.notes
    if runner.length:
        yield f"The script ends after {plural(runner.length, 'step')}, so it was run several times."


def of_capture(
    captured: Capture, operators: Sequence[Operator], is_trace_whole: bool, on_gpu: bool
) -> Iterator[str]:
    if not is_trace_whole:
        yield f"A step has so many operators that {TRACE} holds only the first of them."
    if captured.weights is not None:
        yield "The trace and the tensors' peak are of a generation's first few tokens."
    if on_gpu and not any(row.kernel for row in operators):
        yield "torch.profiler recorded no GPU kernel, so only operators are listed."
    elif captured.has_lost_kernels():
        yield "torch.profiler lost some GPU kernels, so their table is incomplete."


def of_recipe(
    runner: Stepper, recipe: Mapping[str, Value], sites: Sequence[Site], is_onnx_file: bool
) -> Iterator[str]:
    block = next((site.block for site in sites if site.by_recipe), sites[0].block)
    if block and not is_onnx_file:
        yield (
            f"Under {block} the model is one block, with the FLOPs of its eager "
            "form. Profile it eager to see its layers."
        )
    if recipe.get("cuda_graph") == "on":
        yield "The step is timed with its CUDA graphs, but the layers without them."
    if any(knob.role is Role.ENGINE for knob in runner.settings.knobs):
        on_cpu = runner.device.type == "cpu"
        where = "the figure for the whole process" if on_cpu else "compare's peak memory"
        yield f"The engine's own memory shows only in {where}."
