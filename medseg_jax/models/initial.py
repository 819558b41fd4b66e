"""The variables that a model starts from."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import flax.linen as nn
import jax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.extend.random import define_prng_impl, rbg_prng_impl
from jax.interpreters.partial_eval import dce_jaxpr

from medseg_jax.array_cache import fingerprint
from medseg_jax.cache import cache_root
from medseg_jax.errors import UserError
from medseg_jax.files import write_atomically
from medseg_jax.saved_model import SavedModel
from medseg_nn.masks import Tree, merge
from medseg_nn.parameters import variable_shapes

T = TypeVar("T")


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


def draw(init: Callable[[jax.Array], T], seed: int) -> T:
    """Only the operations that the result needs, one by one.

    As one program, each parameter's draw would be compiled anew, which takes five times as long.
    """
    key = jax.random.key(seed, impl=_PHILOX)
    traced, shapes = jax.make_jaxpr(init, return_shape=True)(key)
    needed, _ = dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)
    leaves = jax.core.eval_jaxpr(needed, traced.consts, key)
    return jax.tree.unflatten(jax.tree.structure(shapes), jax.device_get(leaves))


def initial_variables(
    module: nn.Module,
    example: Sequence[Any],
    pretrained: Tree,
    seed: int,
    saved: SavedModel | None,
    apart: Collection[str] = (),
) -> dict[str, Any]:
    """The `pretrained` parameters, with all else from `saved` or, without one, newly drawn.

    `apart` names saved parameters that belong to another module.
    """
    if saved is None:
        given = flatten_dict({"params": pretrained})

        def init(key: jax.Array) -> dict[tuple[str, ...], jax.Array]:
            # Leaving the pretrained ones out spares drawing them.
            return {
                path: v for path, v in flatten_dict(module.init(key, *example)).items() if path not in given
            }

        return unflatten_dict(given | draw(init, seed))

    variables = merge({"params": pretrained}, saved.variables)
    variables["params"] = {name: tree for name, tree in variables["params"].items() if name not in apart}
    if misfit := _first_misfit(module, example, variables):
        raise UserError(
            f"The weights in {saved.folder} do not fit this recipe's model, at {misfit}. "
            "Use the `model` settings that it was trained with."
        )
    return variables


def _first_misfit(module: nn.Module, example: Sequence[Any], variables: Tree) -> str | None:
    """Tracing the module takes a second, so the cache remembers which shapes fit it."""

    def shapes(tree: Tree) -> set[tuple[str, tuple[int, ...]]]:
        return {(path, leaf.shape) for path, leaf in flatten_dict(tree, sep="/").items()}

    proof = cache_root() / "fitting" / fingerprint(module.config, sorted(shapes(variables)))
    with contextlib.suppress(OSError):
        proof.read_bytes()
        return None
    if differing := shapes(variables) ^ shapes(variable_shapes(module.init, *example)):
        return min(differing)[0]
    with contextlib.suppress(OSError):
        write_atomically(proof, "")
    return None
