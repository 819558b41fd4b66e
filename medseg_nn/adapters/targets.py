"""Which layers a user's globs choose."""

import difflib
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

Path = tuple[str, ...]


def matching(targets: Sequence[str], paths: Collection[Path]) -> list[Path]:
    """The `paths` that match any target. A leading `*/` also matches at the top level."""
    globs = _as_list(targets)
    return [
        path
        for path in paths
        if any(fnmatchcase(start + "/".join(path), glob) for glob in globs for start in ("", "/"))
    ]


def choose_layers(
    targets: Sequence[str],
    dense: Collection[Path],
    adapted: Collection[Path],
    modules: Collection[Path],
    advice: str = "",
) -> list[Path]:
    """The `dense` layers that `targets` match. Each must match one, and none that is `adapted` already.

    `modules` and `advice` explain a target that matches only modules of other kinds.
    """
    if not _as_list(targets):
        raise ValueError(f"`targets` is empty. The dense layers are {listed(dense)}.")
    for target in _as_list(targets):
        if twice := matching(target, adapted):
            raise ValueError(f"{target!r} matches {listed(twice)}, where there is an adapter already.")
        if matching(target, dense):
            continue
        problem = "matches no layer."
        if others := matching(target, modules):
            problem = f"matches only {listed(others)}, and no dense layer.{advice}"
        nearest = sorted(dense, key=lambda path: -_likeness(target, path))
        raise ValueError(
            f"{target!r} {problem} A target is a glob over a layer's whole path, such as '*/query'. "
            f"Dense layers, the nearest first: {listed(nearest)}."
        )
    return matching(targets, dense)


def listed(paths: Collection[Path], most: int = 6) -> str:
    shown = ", ".join(repr("/".join(path)) for path in list(paths)[:most]) or "none"
    return shown if len(paths) <= most else f"{shown} and {len(paths) - most} more"


def _as_list(targets: Sequence[str]) -> list[str]:
    return [targets] if isinstance(targets, str) else list(targets)


def _likeness(target: str, path: Path) -> float:
    tail = "/".join(path[-len(target.split("/")) :])
    return difflib.SequenceMatcher(None, target, tail).ratio()
