"""The variables that a model starts from."""

from collections.abc import Callable
from typing import Any

import jax
from flax.traverse_util import flatten_dict, unflatten_dict

from medseg_jax.errors import UserError
from medseg_jax.saved_model import SavedModel
from medseg_nn.masks import Tree, merge


def initial_variables(
    init: Callable[[jax.Array], Tree], pretrained: Tree, seed: int, saved: SavedModel | None
) -> dict[str, Any]:
    """The `pretrained` parameters, with all else from `saved` or, without one, from `init`."""
    given = flatten_dict({"params": pretrained})
    if saved is None:
        # Leaving the pretrained ones out spares drawing them. This generator compiles fastest.
        draw = jax.jit(lambda key: {p: v for p, v in flatten_dict(init(key)).items() if p not in given})
        return unflatten_dict(given | jax.device_get(draw(jax.random.key(seed, impl="rbg"))))

    shapes = jax.eval_shape(init, jax.random.key(0))
    variables = merge({"params": pretrained}, saved.variables)
    variables["params"].pop("clip", None)  # A random CLIP is stored beside the model, but is no part of it.
    expected = {path: leaf.shape for path, leaf in flatten_dict(shapes).items()}
    found = {path: leaf.shape for path, leaf in flatten_dict(variables).items()}
    if differing := sorted(set(expected.items()) ^ set(found.items())):
        raise UserError(
            f"The weights in {saved.folder} do not fit this recipe's model, at {'/'.join(differing[0][0])}. "
            "Use the `model` settings that it was trained with."
        )
    return variables
