"""A run's folder, and the rule that only the same job may write to it again."""

import contextlib
import dataclasses
import importlib.metadata
import math
import time
import uuid
from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Any

import filelock
import jax
from etils import epath
from pydantic import Field

from medseg_jax.config.recipes import (
    Flat,
    forbidden_changes,
    reading_keys,
    settings_of,
    to_yaml,
    with_bit_depth_rule,
)
from medseg_jax.config.roles import Occasion
from medseg_jax.config.settings import Recipe
from medseg_jax.data.lookup import children
from medseg_jax.errors import UserError
from medseg_jax.models.registry import stored_recipe
from medseg_jax.runtime import cluster
from medseg_jax.runtime.console import say
from medseg_jax.runtime.devices import compute_dtype, describe_devices
from medseg_jax.storage.code import source_fingerprint
from medseg_jax.storage.files import is_local, read_versioned_json, write_atomically, write_json
from medseg_jax.storage.hashes import fingerprint
from medseg_jax.training.history import read_lines
from medseg_jax.training.objective import loss_probe

FORMAT_VERSION = 3
# The demo draws its data into its run, before the run begins.
PHANTOMS = "phantoms"
_OWNER = ".owner"
_REQUIRED = {"recipe": dict, "hashes": dict[str, str], "starts": Annotated[list[dict], Field(min_length=1)]}
# For this long, a host may go on believing that a new file does not exist.
_NFS_CACHE_SECONDS = 70
_OWN_CODE = source_fingerprint("l3seg_jax", "medseg_jax", "medseg_nn", "vilmedsam_jax")
_LIBRARIES = ("medseg-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain")


@dataclasses.dataclass(frozen=True)
class Run:
    folder: epath.Path
    _job: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex, compare=False)

    @property
    def history(self) -> epath.Path:
        return self.folder / "history.jsonl"

    @property
    def validation(self) -> epath.Path:
        return self.folder / "validation.jsonl"

    @property
    def checkpoints(self) -> epath.Path:
        return self.folder / "checkpoints"

    @property
    def tensorboard(self) -> epath.Path:
        return self.folder / "tensorboard"

    @property
    def best_model(self) -> epath.Path:
        return self.folder / "model"

    @property
    def last_model(self) -> epath.Path:
        return self.folder / "model-last"

    @property
    def report(self) -> epath.Path:
        return self.folder / "report.html"

    def record(self) -> dict[str, Any]:
        """Empty until a job has claimed the folder."""
        file = self.folder / "run.json"
        return read_versioned_json(file, FORMAT_VERSION, **_REQUIRED) if file.exists() else {}

    def begun(self) -> dict[str, Any] | None:
        """Its record, once it has finished a step."""
        record = self.record()
        return record if record and (read_lines(self.history) or self.best_model.exists()) else None

    def settled(self, recipe: Recipe, given: Collection[str] = ()) -> Flat:
        """What a run that has begun took from its data or its `init`, and no `given` key sets."""
        if not (record := self.begun()) or _family_of(record) != recipe.model.family:
            return {}
        stored = _recipe_of(record)
        keys = [key for key in reading_keys(recipe) if recipe.init and key not in given]
        if recipe.data.window is None and (recipe.init or not isinstance(stored.data.window, tuple)):
            keys.append("data.window")
        return {key: settings_of(stored)[key] for key in keys}

    def check(self, recipe: Recipe, hashes: Mapping[str, str] | None = None) -> None:
        """Refuse a folder that holds anything but this job. One that never finished a step may be reused."""
        if not (self.folder / "run.json").exists():
            if any(p.name != PHANTOMS and not p.name.startswith(".") for p in children(self.folder)):
                raise UserError(
                    f"{self.folder} is not empty and is not a run. Choose a new folder for `out`."
                )
            return
        if not (record := self.begun()):
            return
        changes = _changed_settings(record, recipe)
        if not changes and self.had_other_loss(recipe):
            changes.append("its code for the loss differed")
        if hashes is not None:
            names = sorted(hashes.keys() | record["hashes"].keys())
            changes += [
                f"its {name} differed" for name in names if hashes.get(name) != record["hashes"].get(name)
            ]
        if changes:
            raise UserError(
                f"{self.folder} holds another run: {'; '.join(changes)}. Choose a new folder for `out`, "
                "with `init` if you want to start from that run's model."
            )

    def had_other_loss(self, recipe: Recipe) -> bool:
        """Whether the built-in terms have been edited since it began."""
        probe = self.record().get("loss_probe")
        return probe is not None and not math.isclose(probe, loss_probe(recipe), rel_tol=1e-4)

    @contextlib.contextmanager
    def claim(self, recipe: Recipe, hashes: Mapping[str, str]) -> Iterator[None]:
        """Hold the folder for this job, and record the job in it. A collective."""
        if len(set(cluster.gather(fingerprint(_settings(recipe), hashes)))) > 1:
            raise UserError("The processes of this job differ in their settings, data or base weights.")
        with contextlib.ExitStack() as stack:
            cluster.from_leader(lambda: self._take(recipe, hashes, stack))
            deadline = time.monotonic() + _NFS_CACHE_SECONDS
            while not (self.folder / "run.json").exists():
                if time.monotonic() > deadline:
                    raise UserError(
                        f"Not every host sees {self.folder}. Give `out` a shared disk or a bucket."
                    )
                time.sleep(1)
            yield

    def allow_fresh_start(self, recipe: Recipe) -> None:
        """Only a run that was cut short before its first checkpoint may begin again."""
        steps = len(read_lines(self.history))
        had_one = self.last_model.exists() or steps > 2 * recipe.checkpoint.every_steps
        if steps and self.best_model.exists() and (had_one or not self.checkpoints.exists()):
            raise UserError(
                f"{self.folder} has trained for {steps} steps, but its checkpoints are gone. "
                "Choose a new folder for `out`, with `init` to start from its best model."
            )

    def describe_finished(self) -> str:
        first = self.record()["starts"][0]
        other = "" if first.get("code") == _OWN_CODE else " It began with other code of medseg-jax than this."
        return f"{self.folder} has finished, so no step is taken.{other} To train anew, choose a new `out`."

    def confirm_claim(self) -> None:
        """Buckets have no locks, and some file systems lock within a host only. There the later job wins."""
        if (self.folder / _OWNER).read_text() != self._job:
            raise UserError(f"Another job has taken over {self.folder}, so this one stops without saving.")

    def _take(self, recipe: Recipe, hashes: Mapping[str, str], stack: contextlib.ExitStack) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        if is_local(self.folder):
            try:
                stack.enter_context(filelock.FileLock(self.folder / ".lock", timeout=0))
            except filelock.Timeout:
                raise UserError(f"Another job is training in {self.folder}. Choose a new `out`.") from None
        self.check(recipe, hashes)
        for folder in (self.folder, self.best_model, self.last_model):
            for left_by_a_crash in folder.glob(".*.partial"):
                left_by_a_crash.unlink()
        write_atomically(self.folder / _OWNER, self._job)

        starts = self.record().get("starts", [])
        start = {
            "versions": {name: importlib.metadata.version(name) for name in _LIBRARIES},
            "devices": describe_devices(),
            "processes": jax.process_count(),
            "precision": compute_dtype(recipe.model.precision).name,
            "code": _OWN_CODE,
        }
        if starts and (earlier := starts[-1].get("precision", start["precision"])) != start["precision"]:
            say(f"This run computed in {earlier}, and goes on in {start['precision']} on these devices.")
        record = {
            "format_version": FORMAT_VERSION,
            "recipe": recipe.model_dump(mode="json"),
            "hashes": hashes,
            "loss_probe": loss_probe(recipe),
            "starts": starts if starts[-1:] == [start] else [*starts, start],
        }
        write_json(self.folder / "run.json", record)
        write_atomically(self.folder / "config.yaml", to_yaml(recipe))


def _family_of(record: Mapping[str, Any]) -> str | None:
    return record["recipe"].get("model", {}).get("family")


def _recipe_of(record: Mapping[str, Any]) -> Recipe:
    recipe = stored_recipe(record["recipe"])
    return with_bit_depth_rule(recipe) if record["format_version"] < 3 else recipe


def _changed_settings(record: Mapping[str, Any], recipe: Recipe) -> list[str]:
    if (family := _family_of(record)) != recipe.model.family:
        return [f"model.family was {family}, not {recipe.model.family}"]
    earlier = _recipe_of(record)
    before, now = settings_of(earlier), settings_of(recipe)
    keys = forbidden_changes(earlier, recipe, Occasion.RESUME)
    return [f"{key} was {before.get(key)}, not {now.get(key)}" for key in keys]


def _settings(recipe: Recipe) -> dict[str, Any]:
    return {k: v for k, v in settings_of(recipe).items() if not recipe.role_of(k).may_change(Occasion.RESUME)}
