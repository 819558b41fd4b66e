"""Parts by name, so that a recipe can ask for a user's own."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Generic, TypeVar

from medseg_jax.errors import UserError, suggest

T = TypeVar("T")


class Registry(Generic[T]):
    """Names only ever find what a program has registered, so no recipe or model file can run code."""

    def __init__(self, kind: str, built_in: Mapping[str, T], reserved: Collection[str] = ()) -> None:
        self._kind, self._entries, self._reserved = kind, dict(built_in), [*built_in, *reserved]

    def registrar(self, name: str) -> Callable[[T], T]:
        """A decorator. A later part of the same name replaces an earlier one, as in a notebook."""
        if not isinstance(name, str) or not name.replace("-", "_").isidentifier():
            raise UserError(
                f'The name of a {self._kind} must be one word, as in register_{self._kind}("mine").'
            )
        if name in self._reserved:
            raise UserError(f"{name} is built in. Give your {self._kind} another name.")

        def register(part: T) -> T:
            self._entries[name] = part
            return part

        return register

    def is_users(self, name: str) -> bool:
        return name in self._entries and name not in self._reserved

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __getitem__(self, name: str) -> T:
        self.require(name)
        return self._entries[name]

    def require(self, name: str) -> None:
        if name not in self._entries:
            raise UserError(
                f"No {self._kind} is called {name}. {suggest(name, dict.fromkeys([*self._reserved, *self]))} "
                f"For one of your own, first run its medseg_jax.register_{self._kind}, or name that file in "
                "MEDSEG_PLUGINS."
            )
