"""The variables that a model starts from."""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import flax
import flax.linen as nn
import jax
import numpy as np
from flax.core import DenyList
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.extend.random import define_prng_impl, rbg_prng_impl
from jax.interpreters.partial_eval import dce_jaxpr

from medseg_jax.errors import UserError
from medseg_jax.models.proofs import check_once
from medseg_jax.models.saved import SavedModel
from medseg_jax.storage.code import code_fingerprint, source_fingerprint
from medseg_nn.masks import Tree, merge
from medseg_nn.parameters import variable_shapes

T = TypeVar("T")
_MODULES_CODE = source_fingerprint("l3seg_jax", "medseg_nn", "vilmedsam_jax")
_KEPT = DenyList(("intermediates", "losses"))


def _philox_bits(key: jax.Array, width: int, shape: Sequence[int]) -> jax.Array:
    return jax.lax.rng_bit_generator(key, shape, f"uint{width}", jax.lax.RandomAlgorithm.RNG_PHILOX)[1]


# `rbg` keys compile fastest, but leave the generator to the platform. This is the one that a CPU takes.
_PHILOX = define_prng_impl(
    key_shape=rbg_prng_impl.key_shape,
    seed=rbg_prng_impl.seed,
    split=rbg_prng_impl.split,
    fold_in=rbg_prng_impl.fold_in,
    random_bits=_philox_bits,
    name="philox_rbg",
)


def run_initialisers(init: Callable[[jax.Array], T], seed: int) -> T:
    """Only the operations that the result needs, one by one.

    As one program, each parameter's draw would be compiled anew, which takes five times as long.
    """
    key = jax.random.key(seed, impl=_PHILOX)
    traced, shapes = jax.make_jaxpr(init, return_shape=True)(key)
    needed, _ = dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)
    leaves = jax.core.eval_jaxpr(needed, traced.consts, key)
    return jax.tree.unflatten(jax.tree.structure(shapes), jax.device_get(leaves))


def train_argument(module: nn.Module, train: bool) -> dict[str, Any]:
    """For a module that takes it."""
    return {"train": train} if "train" in inspect.signature(module.__call__).parameters else {}


def shapes_of_variables(module: nn.Module, example: Sequence[Any]) -> dict[str, Any]:
    return {"batch_stats": {}} | variable_shapes(functools.partial(_init, module), *example)


def initial_variables(
    module: nn.Module,
    example: Sequence[Any],
    pretrained: Tree,
    seed: int,
    saved: SavedModel | None,
    apart: Collection[str] = (),
) -> dict[str, Any]:
    """The `pretrained` variables, with all else from `saved` or, without one, newly drawn.

    `apart` names saved parameters that belong to another module.
    """
    if saved is None:
        given = flatten_dict(pretrained)

        def init(key: jax.Array) -> dict[tuple[str, ...], jax.Array]:
            # Leaving the pretrained ones out spares drawing them.
            drawn = flatten_dict(_init(module, key, *example))
            return {path: leaf for path, leaf in drawn.items() if path not in given}

        return {"batch_stats": {}} | unflatten_dict(given | run_initialisers(init, seed))

    variables: dict[str, Any] = {"batch_stats": {}} | merge(pretrained, saved.variables)
    variables["params"] = {name: tree for name, tree in variables["params"].items() if name not in apart}
    _require_fit(module, example, variables, saved)
    return variables


def differing_paths(first: Tree, second: Tree) -> list[str]:
    """Where one has a leaf that the other lacks, or has in another shape."""
    return sorted({path for path, _ in _shapes(first) ^ _shapes(second)})


def _init(module: nn.Module, key: Any, *example: Any) -> dict[str, Any]:
    variables = nn.meta.unbox(module.init(key, *example, **train_argument(module, False), mutable=_KEPT))
    if others := variables.keys() - {"params", "batch_stats"}:
        raise UserError(f"The module has the collection {min(others)}. Only params and batch_stats are kept.")
    return dict(variables)


def _shapes(tree: Tree) -> set[tuple[str, tuple[int, ...]]]:
    return {(path, np.shape(leaf)) for path, leaf in flatten_dict(tree, sep="/").items()}


def _require_fit(module: nn.Module, example: Sequence[Any], variables: Tree, saved: SavedModel) -> None:
    def check() -> None:
        if differing := differing_paths(variables, shapes_of_variables(module, example)):
            raise UserError(
                f"The weights in {saved.folder} do not fit this recipe's model, at {differing[0]}. "
                "Use the model's settings, and code, that it was trained with."
            )

    inputs, code = jax.tree.map(np.shape, example), code_fingerprint(module)
    check_once(check, _MODULES_CODE, flax.__version__, code, inputs, sorted(_shapes(variables)))
