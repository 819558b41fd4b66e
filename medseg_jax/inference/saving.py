"""A program's own variables as a saved model."""

from collections.abc import Mapping, Sequence

import numpy as np
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict

from medseg_jax.config.settings import Recipe
from medseg_jax.errors import UserError
from medseg_jax.models.initial import differing_paths
from medseg_jax.models.model import Model
from medseg_jax.models.registry import save_model
from medseg_jax.models.saved import DESCRIPTION
from medseg_jax.runtime import cluster
from medseg_jax.storage.files import require_empty, staged_folder
from medseg_nn.masks import Tree, merge


def save_variables(
    folder: epath.Path, model: Model, recipe: Recipe, variables: Tree, seen: Mapping[str, Sequence[str]]
) -> None:
    """A base's weight is stored if it has changed. A collective: the leader writes."""
    provenance = model.provenance(load_all=True)
    own = provenance.whole(model.variables)
    if not isinstance(variables, Mapping) or "params" not in variables:
        raise UserError(
            "The variables must be a dictionary with params and any batch_stats, as segmenter.variables is."
        )
    # An encoder that was loaded only after the variables were taken stays as it is.
    absent = {key: tree for key, tree in provenance.frozen_encoders.items() if key not in variables["params"]}
    variables = merge({"params": absent}, variables)
    if differing := differing_paths(variables, own):
        raise UserError(
            f"These variables differ from the model's at {differing[0]}: it is missing, extra or of another "
            "shape. Save all of segmenter.variables, with your changes merged in."
        )
    before, changed = flatten_dict(own), {}
    trains = flatten_dict({"params": model.trainable_mask(own["params"])})
    for path, leaf in flatten_dict(variables).items():
        values = np.asarray(leaf, before[path].dtype)
        if trains.get(path) or not np.array_equal(values, before[path]):
            changed[path] = values

    def write() -> None:
        require_empty(folder)
        with staged_folder(folder, last=DESCRIPTION) as staged:
            save_model(staged, model, recipe, unflatten_dict(changed), seen)

    cluster.from_leader(write)
