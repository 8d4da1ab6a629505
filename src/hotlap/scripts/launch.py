"""`hotlap run` and `hotlap.use`: the user's code for real, under a recipe.

`run` starts a fresh interpreter, and applies the recipe when the script imports torch, so that the
variables it sets first count.
"""

import atexit
import json
import os
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from hotlap.basics.importing import when_imported
from hotlap.basics.patching import patch
from hotlap.basics.temporary import TemporaryFolder
from hotlap.errors import HotlapError, unknown
from hotlap.processes.torchrun import rank_and_size
from hotlap.recipe import MODES, Mode, RecipeLike, Value, label, parse
from hotlap.report.text import printable
from hotlap.scripts.as_python import python_words, run_as_main
from hotlap.scripts.quick_imports import hasten_imports

if TYPE_CHECKING:
    from hotlap.scripts.attachment import Attachment

# Never closed: exit handlers and the script's last lines still run under the recipe.
_PATCHES = ExitStack()
# The recipe of this process, with its mode, once it has one.
_IN_USE: list[tuple[dict[str, Value], Mode | None]] = []


def command(
    target: str, arguments: list[str], recipe: Mapping[str, Value], mode: Mode | None
) -> list[str]:
    if not recipe:  # nothing to apply, so nothing to attach
        return [sys.executable, *python_words(target), *arguments]
    return [sys.executable, "-m", __name__, json.dumps([target, recipe, mode]), *arguments]


def use(recipe: RecipeLike, *, mode: Mode | None = None) -> None:
    """Apply a recipe to the rest of this process, as `hotlap run` does to a script.

    Put it at the top of a notebook, or of a script that another launcher starts. `mode` defaults
    to the one that the recipe was tuned for. For a recipe of your own it is "infer" if a knob is
    for inference only, and otherwise "train".
    """
    parsed = parse(recipe)
    if (mode := mode or parsed.mode) not in (None, *MODES):
        raise unknown("mode", mode, MODES)
    if os.environ.get("HOTLAP_TRIAL") or [(parsed, mode)] == _IN_USE:
        return  # a trial has a recipe of its own, and a notebook's cell may be run again
    if _IN_USE:
        say(f"{label(parsed)} is not applied: this process already has {label(_IN_USE[0][0])}")
    elif parsed:
        _attach(parsed, mode)
        _IN_USE.append((parsed, mode))


def _main() -> None:
    target, recipe, mode = json.loads(sys.argv[1])
    attached: list[Attachment] = []

    def attach(_: ModuleType) -> None:
        try:
            attached.append(_attach(recipe, mode))
        except HotlapError as error:
            say(f"error: {error}")
            raise SystemExit(error.exit_code) from None

    hasten_imports(is_over=lambda: any(each.calls for each in attached))
    when_imported("torch", attach)
    _IN_USE.append((recipe, mode))
    try:
        run_as_main(target, sys.argv[2:])
    except (SystemExit, KeyboardInterrupt):
        raise
    except BaseException as error:
        ours = error.__traceback__
        while ours and Path(ours.tb_frame.f_code.co_filename).parent == Path(__file__).parent:
            ours = ours.tb_next
        sys.excepthook(type(error), error.with_traceback(ours), ours)
        sys.exit(1)


def _attach(recipe: dict[str, Value], mode: Mode | None) -> "Attachment":
    import torch

    from hotlap.knobs import registry
    from hotlap.knobs.base import NO_EFFECT
    from hotlap.knobs.settings import is_tuned, mode_for
    from hotlap.pytorch.calls import calling
    from hotlap.scripts.applier import Applier
    from hotlap.scripts.attachment import Attachment

    recipe = registry.resolve(recipe)
    say(f"running with {label(recipe)}")
    scratch = _scratch(is_needed=registry.runs_in_engine(recipe))
    applier = Applier(
        recipe, mode or mode_for(recipe), scratch, lambda e: say(f"a loader is left alone: {e}")
    )
    applier.context.is_real = True
    applier.on_left_alone = lambda name, reason: say(f"{name} is left alone: {reason}")
    fallen_back = set()

    def on_fall_back(name: str, message: str) -> None:
        fallen_back.add(name)
        say(f"{name} {message}")

    applier.context.on_fall_back = on_fall_back
    attachment, process = Attachment(applier), os.getpid()
    attachment.attach(_PATCHES)

    def with_plain_models(save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            modules = (part for root in attachment.roots.values() for part in root.modules())
            for module in filter(is_tuned, modules):
                stack.enter_context(calling(module, None))
            return attachment.busy(save, *args, **kwargs)

    def scripting(script: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not (args and isinstance(args[0], type)):
            return with_plain_models(script, *args, **kwargs)
        # A class's names are looked up by counting frames, and the patch adds two.
        return script(*args, **kwargs | {"_frames_up": kwargs.get("_frames_up", 0) + 2})

    patch(_PATCHES, torch.jit, "script", scripting)
    for owner, name in ((torch.jit, "trace"), (torch.export, "export"), (torch.onnx, "export")):
        patch(_PATCHES, owner, name, with_plain_models)

    @atexit.register
    def report() -> None:
        if os.getpid() != process:
            return
        if not attachment.calls:
            say("the script never called a model, so most of the recipe did nothing")
            return
        try:
            effects = attachment.busy(applier.settings.read_back)
        except HotlapError as error:
            say(str(error))
            return
        for name, effect in effects.items():
            if effect.startswith(NO_EFFECT) and name not in (
                *applier.settings.left_alone,
                *fallen_back,
            ):
                say(f"{name} had {effect}")

    return attachment


def _scratch(is_needed: bool) -> Path:
    """Where exports go. A process that is killed can't remove it, so it is made only for those."""
    if not is_needed:
        return Path(tempfile.gettempdir())
    folder = TemporaryFolder("export")
    atexit.register(folder.remove)
    return folder.path


def say(message: str) -> None:
    if rank_and_size()[0] == 0:
        print(f"hotlap: {printable(message)}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    from hotlap.scripts import launch  # so that nothing of it lives in the script's `__main__`

    launch._main()
