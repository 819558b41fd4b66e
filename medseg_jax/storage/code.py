"""Hashes of code, so that nothing computed before an edit passes for its result."""

import collections
import dataclasses
import dis
import functools
import importlib.util
import re
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping, Set
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from medseg_jax.storage.hashes import fingerprint

_OWN_PACKAGES = ("conversion", "l3seg_jax", "medseg_jax", "medseg_nn", "vilmedsam_jax")
_FRAMEWORKS = ("flax", "jax", "numpy", "optax")
# Libraries whose objects hold settings, and no state of a process.
_HOLDERS_OF_VALUES = ("argparse", "optax", "types")
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_PLAIN = (
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    range,
    slice,
    np.dtype,
    np.generic,
    re.Pattern,
    PurePath,
)


def source_fingerprint(*packages: str) -> str:
    """A hash of every source file in these packages. Call it on import, before a file can be edited."""
    return fingerprint(*(file.read_bytes() for name in packages for file in _source_files(name)))


def code_fingerprint(part: object, *, with_own_code: bool = False) -> str:
    """A hash of a function, class or object, with the functions and values that it refers to.

    It reads bytecode, so it works in a notebook, and comments do not count. A library's function counts by
    its name and what it closes over. So does one of ours, unless `with_own_code`: a run outlives a release.
    """
    followed = {_package_of(part)} - {*_FRAMEWORKS, *sys.stdlib_module_names, *_OWN_PACKAGES}
    return fingerprint(_Describer(followed | set(_OWN_PACKAGES if with_own_code else ())).describe(part))


class _Describer:
    """Turns an object into nested lists that are the same in every process."""

    def __init__(self, followed: Set[str]) -> None:
        self._followed = followed
        self._met: dict[int, tuple[int, object]] = {}

    def describe(self, value: Any) -> Any:
        if isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, tuple):
            return [self.describe(item) for item in value]
        if isinstance(value, Set):
            return sorted(repr(self.describe(item)) for item in value)
        if id(value) in self._met:
            return self._met[id(value)][0]
        self._met[id(value)] = len(self._met), value  # Kept alive, so that no other object gets its id.
        return self._describe_object(value)

    def _describe_object(self, value: Any) -> Any:
        if isinstance(value, list | collections.deque):
            return self.describe(tuple(value))
        if isinstance(value, Mapping):
            return self.describe(tuple(value.items()))
        if isinstance(value, types.FunctionType):
            return self._describe_function(value)
        if isinstance(value, types.CodeType):
            return [value.co_code, value.co_names, self.describe(value.co_consts)]
        if isinstance(value, types.ModuleType):
            return value.__name__
        if isinstance(value, type):
            return self._describe_class(value)
        if isinstance(value, functools.partial):
            return self.describe((value.func, value.args, value.keywords))
        if isinstance(value, types.MethodType):
            return self.describe((value.__func__, value.__self__))
        if isinstance(value, property | functools.cached_property):
            return self.describe(value.fget if isinstance(value, property) else value.func)
        if hasattr(type(value), "__array__") or hasattr(type(value), "__array_namespace__"):
            is_key = str(getattr(value, "dtype", "")).startswith("key")
            return repr(value) if is_key else fingerprint(np.asarray(value), np.shape(value))
        if dataclasses.is_dataclass(value):
            fields = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
            return self.describe((type(value), *fields))
        if self._is_followed(type(value).__module__) or _package_of(type(value)) in _HOLDERS_OF_VALUES:
            slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
            named = [getattr(value, name, None) for name in slots if not name.startswith("__")]
            return self.describe((type(value), getattr(value, "__dict__", {}), *named))
        # `jax.jit`, `jax.custom_vjp`, `staticmethod` and their like. A logger's state must not count.
        rules = ("fwd", "bwd", "jvp") if _package_of(type(value)) == "jax" else ()
        wrapped = [getattr(value, name, None) for name in ("__name__", "__wrapped__", *rules)]
        return self.describe((type(value), *wrapped))

    def _describe_function(self, function: types.FunctionType) -> Any:
        scope, code = function.__globals__, function.__code__
        bound = (function.__defaults__, function.__kwdefaults__, *_closed_over(function))
        if not self._is_followed(scope.get("__name__", "__main__")):
            return [function.__qualname__, self.describe(bound)]
        steps = list(_instructions(code))
        names = list(dict.fromkeys(step.argval for step in steps if step.opcode in dis.hasname))
        used = [scope[s.argval] for s in steps if s.opname == "LOAD_GLOBAL" and s.argval in scope]
        modules = [each for each in (*used, *bound) if isinstance(each, types.ModuleType)]
        for module in modules:  # It grows, as in `package.module.function`.
            if self._is_followed(module.__name__):
                used += (members := [vars(module)[name] for name in names if name in vars(module)])
                modules += [m for m in members if isinstance(m, types.ModuleType) and m not in modules]
        imported = {step.argval.partition(".")[0] for step in steps if step.opname == "IMPORT_NAME"}
        sources = [source_fingerprint(name) for name in sorted(imported) if name and self._is_followed(name)]
        return [self.describe((code, *bound, *used)), sources]

    def _describe_class(self, kind: type) -> Any:
        if not self._is_followed(kind.__module__):
            # One that a library made at run time, as `nn.remat` does, may derive from the user's.
            return [kind.__name__, self._describe_own_bases(kind)]
        members = {
            name: member
            for name, member in vars(kind).items()
            if not name.startswith("__") or isinstance(member, types.FunctionType)
        }
        defaults = [field.default for field in vars(kind).get("__pydantic_fields__", {}).values()]
        return self.describe((kind.__bases__, members, *defaults))

    def _describe_own_bases(self, kind: type) -> Any:
        return self.describe(tuple(base for base in kind.__mro__[1:] if self._is_followed(base.__module__)))

    def _is_followed(self, module: str | None) -> bool:
        package = (module or "__main__").partition(".")[0]
        if package in self._followed:
            return True
        if package in (*_OWN_PACKAGES, *_FRAMEWORKS) or package in sys.stdlib_module_names:
            return False
        return not any(_is_installed(place) for place in _places_of(package))


def _package_of(part: Any) -> str:
    return (getattr(getattr(part, "func", part), "__module__", None) or "__main__").partition(".")[0]


def _closed_over(function: types.FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The variable has no value yet.
            yield None


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _is_installed(place: str) -> bool:
    return place.startswith(_INSTALLED) or not {"site-packages", "dist-packages"}.isdisjoint(
        Path(place).parts
    )


def _places_of(name: str) -> list[str]:
    """A package's folders, or a module's file. A script or a notebook has none."""
    if name in sys.modules:
        spec = sys.modules[name].__spec__ if name != "__main__" else None
    else:
        spec = importlib.util.find_spec(name) if name.replace(".", "_").isidentifier() else None
    return list(spec.submodule_search_locations or filter(None, [spec.origin])) if spec else []


def _source_files(name: str) -> list[Path]:
    places = list(map(Path, _places_of(name)))
    return [file for place in places for file in (sorted(place.rglob("*.py")) if place.is_dir() else [place])]
