"""A model that is saved whole: transformers' own class, with the recipe applied when it loads."""

import weakref
from pathlib import Path
from typing import Any

from hotlap.basics.temporary import TemporaryFolder
from hotlap.errors import BadInput
from hotlap.generation import hooks
from hotlap.pytorch.calls import get_call, set_call
from hotlap.results.models import Artifact
from hotlap.runners.hf.description import config_of
from hotlap.runners.hf.weights import load_model
from hotlap.runners.stored_recipe import StoredRecipe, device_for


def load_whole(artifact: Artifact, folder: Path) -> Any:
    """Torch's global settings change only during a call or a generation."""
    if (pretrained := artifact.pretrained) is None:
        raise BadInput(f"the run in {folder} doesn't say what model {artifact.file} is")
    path, device = folder / Path(artifact.file).name, device_for(artifact)
    model = load_model(pretrained, config_of(pretrained), path, device)
    scratch = TemporaryFolder("export")
    weakref.finalize(model, scratch.remove)
    recipe = StoredRecipe(artifact, scratch.path)
    recipe.settings.context.is_real = True
    with recipe.in_force():
        recipe.settings.on_model(model)
    if recipe.flags:
        hooks.tune(model, [lambda _: recipe.in_force(), *hooks.tunings_of(model)])
        set_call(model, recipe.in_force()(get_call(model)))
    return model
