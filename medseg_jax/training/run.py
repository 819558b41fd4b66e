"""A run's folder, and the rule that only the same job may write to it again."""

import contextlib
import dataclasses
import importlib.metadata
from collections.abc import Iterator, Mapping
from typing import Any

import filelock
from etils import epath

from medseg_jax.data.lookup import children
from medseg_jax.devices import describe_devices
from medseg_jax.errors import UserError
from medseg_jax.files import is_local, read_versioned_json, write_atomically, write_json
from medseg_jax.recipes import flatten, to_yaml
from medseg_jax.settings import Recipe
from medseg_jax.training.history import read_lines

FORMAT_VERSION = 1
# The demo draws its data into its run, before the run begins.
PHANTOMS = "phantoms"


@dataclasses.dataclass(frozen=True)
class Run:
    folder: epath.Path

    @property
    def history(self) -> epath.Path:
        return self.folder / "history.jsonl"

    @property
    def validation(self) -> epath.Path:
        return self.folder / "validation.jsonl"

    @property
    def best_model(self) -> epath.Path:
        return self.folder / "model"

    @property
    def last_model(self) -> epath.Path:
        return self.folder / "model-last"

    @property
    def report(self) -> epath.Path:
        return self.folder / "report.html"

    def check(self, recipe: Recipe, hashes: Mapping[str, str] | None = None) -> None:
        """Refuse a folder that holds anything but this job. One that never finished a step may be reused."""
        record_file = self.folder / "run.json"
        if not record_file.exists():
            if any(p.name != PHANTOMS and not p.name.startswith(".") for p in children(self.folder)):
                raise UserError(
                    f"{self.folder} is not empty and is not a run. Choose a new folder for --out."
                )
            return
        record = read_versioned_json(record_file, FORMAT_VERSION)
        if not read_lines(self.history) and not self.best_model.exists():
            return
        before, now = _settings(Recipe.model_validate(record["recipe"])), _settings(recipe)
        changes = [
            f"{key} was {before.get(key)}, not {now[key]}" for key in now if before.get(key) != now[key]
        ]
        if hashes is not None:
            names = sorted(hashes.keys() | record["hashes"].keys())
            changes += [
                f"its {name} differed" for name in names if hashes.get(name) != record["hashes"].get(name)
            ]
        if changes:
            raise UserError(
                f"{self.folder} holds another run: {'; '.join(changes)}. Choose a new folder for --out, "
                "with --init if you want to start from that run's model."
            )

    @contextlib.contextmanager
    def claim(self, recipe: Recipe, hashes: Mapping[str, str]) -> Iterator[None]:
        """Hold the folder for this job, and record the job in it."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            if is_local(self.folder):
                try:
                    stack.enter_context(filelock.FileLock(self.folder / ".lock", timeout=0))
                except filelock.Timeout:
                    raise UserError(
                        f"Another job is training in {self.folder}. Choose a new --out."
                    ) from None
            self.check(recipe, hashes)
            versions = {
                name: importlib.metadata.version(name) for name in ("medseg-jax", "jax", "flax", "optax")
            }
            record = {"recipe": recipe.model_dump(mode="json"), "hashes": hashes, "versions": versions}
            write_json(
                self.folder / "run.json",
                {"format_version": FORMAT_VERSION, **record, "devices": describe_devices()},
            )
            write_atomically(self.folder / "config.yaml", to_yaml(recipe))
            yield


def _settings(recipe: Recipe) -> dict[str, Any]:
    # Paths may change between starts, because what they hold is compared by its hash.
    free = {"checkpoint.every_steps", "data.folders", "init", *(f"model.{key}" for key in recipe.model.BASES)}
    return {key: value for key, value in flatten(recipe.model_dump(mode="json")).items() if key not in free}
