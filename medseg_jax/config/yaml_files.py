"""The YAML files of recipes and studies."""

import collections
import itertools
from collections.abc import Collection, Mapping
from importlib import resources
from typing import Any

import yaml
from etils import epath

from medseg_jax.errors import UserError, suggest
from medseg_jax.storage.files import absolute

_MAX_BYTES, _MAX_VALUES, _MAX_DEPTH = 10**6, 100_000, 20


def built_in_recipes() -> dict[str, str]:
    return packaged_yaml("configs")


def packaged_yaml(folder: str) -> dict[str, str]:
    """The text of each YAML file in a folder of this package, by name."""
    files = (resources.files("medseg_jax") / folder).iterdir()
    texts = {f.name.removesuffix(".yaml"): f.read_text("utf-8") for f in files if f.name.endswith(".yaml")}
    return dict(sorted(texts.items()))


class _StrictLoader(yaml.SafeLoader):
    """PyYAML lets a repeated key silently replace the first, and aliases multiply without end."""

    def construct_document(self, node: yaml.Node) -> Any:
        pending = [(node, 0)]
        for _ in range(_MAX_VALUES):
            if not pending:
                return super().construct_document(node)
            inner, depth = pending.pop()
            if depth > _MAX_DEPTH:
                break
            if not isinstance(inner, yaml.ScalarNode):
                is_mapping = isinstance(inner, yaml.MappingNode)
                children = itertools.chain(*inner.value) if is_mapping else inner.value
                pending += [(child, depth + 1) for child in children]
        raise ValueError(
            f"with its aliases written out, it has over {_MAX_VALUES:,} values or {_MAX_DEPTH} levels. "
            "Remove any alias that holds itself, or many others."
        )

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        counts = collections.Counter(str(key.value) for key, _ in node.value)
        if repeated := [key for key, count in counts.items() if count > 1]:
            raise ValueError(f"it has the key {repeated[0]} twice. Join the two.")
        return super().construct_mapping(node, deep)


def read_yaml(kind: str, source: str, built_in: Mapping[str, str], descendants: Collection[str]) -> Any:
    """A built-in recipe or study, or a file. `descendants` are those that extend it."""
    if source in descendants:
        raise UserError(f"The {kind} {source} extends itself.")
    if source not in built_in and not epath.Path(source).is_file():
        raise UserError(f"{source} is neither a built-in {kind} nor a file. {suggest(source, built_in)}")
    if source not in built_in and epath.Path(source).stat().length > _MAX_BYTES:
        raise UserError(f"{source} is larger than {_MAX_BYTES // 10**6} MB, and so is no {kind}.")
    try:
        return yaml.load(built_in.get(source) or epath.Path(source).read_bytes(), _StrictLoader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{source} is not valid YAML: {error}") from error


def locate(name: object, built_in: Collection[str], source: str) -> str:
    """What the file `source` means by `name`: a built-in one, or a path relative to itself."""
    return str(name if str(name) in built_in else absolute(epath.Path(source).parent / str(name)))
