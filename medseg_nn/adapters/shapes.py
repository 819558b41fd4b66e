"""What a Linen layer's parameters say about it, since a compact module shows its layers only as it runs."""

import re
from collections.abc import Mapping

import flax.linen as nn

from medseg_nn.adapters.general import Sizes
from medseg_nn.adapters.targets import Path
from medseg_nn.masks import Tree

# How many axes of the kernel are inputs and outputs, in the layers of Flax's attention.
_ATTENTION_AXES = {"query": (1, 2), "key": (1, 2), "value": (1, 2), "out": (2, 1)}


def possible_sizes(path: Path, modules: dict[Path, Tree]) -> set[Sizes]:
    """Every way to read the kernel at `path` as a dense layer's. There is none for a convolution's."""
    layer, name = modules[path], path[-1] if path else ""
    kernel, bias = parameter_shape(layer, "kernel"), parameter_shape(layer, "bias")
    axes = [(i, o) for i in range(1, len(kernel)) for o in range(1, len(kernel) - i + 1)]
    if bias:
        axes = [(i, o) for i, o in axes if kernel[: -i - o] + kernel[-o:] == bias]
    if len(kernel) > 2:
        if re.search(r"Dense_\d+$", name):
            axes = [pair for pair in axes if pair == (1, 1)] or axes
        elif name in _ATTENTION_AXES and _is_attention(modules[path[:-1]]):
            axes = [pair for pair in axes if pair == _ATTENTION_AXES[name]]
        elif _looks_like_convolution(name, kernel, bias):
            axes = []
    return {Sizes.of_kernel(kernel, *pair) for pair in axes}


def parameter_shape(layer: Tree, name: str) -> tuple[int, ...]:
    """Empty if the layer has no such parameter."""
    return tuple(getattr(nn.meta.unbox(layer.get(name)), "shape", ()))


def _is_attention(module: Tree) -> bool:
    if not all(isinstance(module.get(name), Mapping) for name in _ATTENTION_AXES):
        return False
    value, out = (parameter_shape(module[name], "kernel") for name in ("value", "out"))
    return len(value) == len(out) >= 3 and value[-2:] == out[-3:-1]


def _looks_like_convolution(name: str, kernel: tuple[int, ...], bias: tuple[int, ...]) -> bool:
    if "DenseGeneral" in name:
        return False
    return bool(re.search(r"Conv\w*_\d+$|(^|_)conv(\d|_|$)", name)) or (len(kernel) >= 4 and len(bias) <= 1)
