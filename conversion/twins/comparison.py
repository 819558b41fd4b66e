"""A Flax module against a PyTorch one, layer by layer."""

import functools
import posixpath
import re
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import torch
from flax.traverse_util import flatten_dict

from conversion.name_table import NameTable
from conversion.twins.encoders import names_in_memory
from medseg_nn.masks import Tree

# The Flax modules whose outputs have a counterpart in PyTorch.
_LAYERS = re.compile(
    r"((vision|text|bert|sam)/)*(patches|embedding_norm|(stage_\d+_)?block_\d+|merge_\d+|neck_norm_2|projection)"
    r"|final_norm|pyramid/norm_\d+|decoder/(fusion|up|attention_norm)_\d+"
)
_CHANNEL_FIRST = re.compile(r"(.*/)?(patches|neck_norm_2|fusion_\d+|up_\d+)")


def compare_layers(
    module: nn.Module,
    variables: Tree,
    reference: torch.nn.Module,
    names: NameTable,
    inputs: Mapping[str, np.ndarray],
) -> dict[str, float]:
    """Each layer's relative L2 error, in the order they run, ending with the logits if there are any.

    `inputs` are the module's arguments in order, under the names that `reference` gives them.
    """
    ours = _flax_outputs(module, variables, inputs)
    in_memory = names_in_memory(reference, names)
    in_file = {path: names.torch_name(path) for path in flatten_dict(variables["params"], sep="/")}
    tensor_names = {path: in_memory.get(name, name) for path, name in in_file.items()}
    counterparts = {layer: _counterpart(layer, tensor_names) for layer in ours if layer != "logits"}
    theirs = _torch_outputs(reference, counterparts, inputs)
    return {layer: _relative_error(layer, ours[layer], expected) for layer, expected in theirs.items()}


def _flax_outputs(module: nn.Module, variables: Tree, inputs: Mapping[str, np.ndarray]) -> dict[str, Any]:
    def is_compared(layer: nn.Module, method: str) -> bool:
        return method == "__call__" and _LAYERS.fullmatch("/".join(layer.path)) is not None

    apply = functools.partial(module.apply, capture_intermediates=is_compared, mutable="intermediates")
    with jax.default_matmul_precision("highest"):
        output, state = jax.jit(apply)(variables, *inputs.values())
    # Modules that share a scope record in one place, the outermost last.
    layers = {"/".join(path[:-1]): calls[-1] for path, calls in flatten_dict(state["intermediates"]).items()}
    return layers | {"logits": output}


def _counterpart(layer: str, tensor_names: Mapping[str, str]) -> str:
    """The innermost PyTorch module that holds all of a Flax module's parameters."""
    held = (name for path, name in tensor_names.items() if path.startswith(f"{layer}/"))
    owners = [name.rpartition(".")[0].replace(".", "/") for name in held]
    return posixpath.commonpath(owners).replace("/", ".")


def _torch_outputs(
    reference: torch.nn.Module, counterparts: Mapping[str, str], inputs: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    outputs = {}

    def record(layer: str, _module: Any, _inputs: Any, output: Any) -> None:
        outputs[layer] = (output[0] if isinstance(output, tuple) else output).numpy().copy()

    for layer, name in counterparts.items():
        reference.get_submodule(name).register_forward_hook(functools.partial(record, layer))
    arguments = {
        name: torch.tensor(np.moveaxis(x, -1, 1) if x.ndim == 4 else x) for name, x in inputs.items()
    }
    with torch.no_grad():
        result = reference.eval()(**arguments)
    return outputs | ({"logits": result.numpy()} if isinstance(result, torch.Tensor) else {})


def _relative_error(layer: str, actual: jax.Array, expected: np.ndarray) -> float:
    if _CHANNEL_FIRST.fullmatch(layer):
        expected = np.moveaxis(expected, 1, -1)
    if actual.size < expected.size:  # CLIP's last vision block computes only the class token.
        expected = expected[:, :1]
    expected = expected.astype(np.float64).reshape(actual.shape)
    return float(np.linalg.norm(np.asarray(actual) - expected) / np.linalg.norm(expected))
