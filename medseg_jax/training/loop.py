"""Steps, validation, early stopping and checkpoints, from wherever the run stands."""

import collections
import contextlib
import statistics
from collections.abc import Callable

import jax
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict
from rich.progress import Progress

from medseg_jax import cluster
from medseg_jax.console import progress_bar, say
from medseg_jax.data.loader import plan_batches, read_batches
from medseg_jax.data.splits import Splits
from medseg_jax.devices import data_mesh
from medseg_jax.errors import Interrupted, UserError
from medseg_jax.evaluator import first_prompts, score
from medseg_jax.metrics import summarise
from medseg_jax.models.protocol import Model
from medseg_jax.saved_model import read_saved_model, save_model
from medseg_jax.segmenter import Segmenter
from medseg_jax.settings import Recipe
from medseg_jax.training.checkpoints import Checkpoints, EarlyStopping, restore
from medseg_jax.training.history import Line
from medseg_jax.training.journal import Journal, RunJournal
from medseg_jax.training.optimizer import make_optimizer
from medseg_jax.training.recorder import NotFinite, StepRecorder
from medseg_jax.training.run import Run
from medseg_jax.training.signals import DeferredSignals
from medseg_jax.training.trainer import Trainer, accumulation_steps

_SMOOTHING_STEPS = 20
_NAMED_IMAGES = 8


class Loop:
    """Every process of a job runs it, and takes the same decisions at the same steps."""

    def __init__(
        self, run: Run, recipe: Recipe, model: Model, splits: Splits, seen: dict[str, list[str]]
    ) -> None:
        self.run, self.recipe, self.model, self.splits, self.seen = run, recipe, model, splits, seen
        settings = recipe.train
        self.epoch_steps = -(-len(splits["train"]) // settings.batch_size)
        self.total_steps = settings.epochs * self.epoch_steps
        self.total_steps = min(self.total_steps, settings.max_steps or self.total_steps)
        self.plan = plan_batches(splits["train"], settings.batch_size, recipe.seed, self.total_steps)
        optimizer, mesh = make_optimizer(settings, self.total_steps, self.epoch_steps), data_mesh()
        accumulation = accumulation_steps(settings, mesh.size)
        self.trainer = Trainer(model, optimizer, recipe.seed, mesh, accumulation, settings.sharding)
        self.segmenter = Segmenter(model, recipe, {})  # It gets weights only while it works.
        self.stopping = EarlyStopping()
        self._recent: collections.deque[Line] = collections.deque(maxlen=_SMOOTHING_STEPS)

    def finish(self) -> None:
        """Train to the end, and leave the best and the last model in the run."""
        self.trainer.state, self.stopping = restore(self.run.checkpoints, self.trainer)
        done, ending = int(self.trainer.state.step), None
        if not done:
            cluster.from_leader(lambda: self.run.allow_fresh_start(self.recipe))
        if done < self.total_steps and not self.stopping.stopped:
            say(f"Resuming after step {done}." if done else "Compiling the training step.")
            with Checkpoints(self.run.checkpoints, done, self.stopping.best_step) as checkpoints:
                ending = self._train(done, checkpoints)
        if not isinstance(ending, Interrupted):
            self._save_model(self.run.last_model)
        if ending:
            raise ending

    def best_segmenter(self) -> Segmenter:
        """The segmenter that validated, already compiled, now with the best model's weights."""
        variables = flatten_dict(self.trainer.variables())
        best = flatten_dict(read_saved_model(self.run.best_model).variables)
        for path in flatten_dict(self.trainer.trained()):
            variables[path] = jax.device_put(best[path], variables[path].sharding)
        self.segmenter.variables = unflatten_dict(variables)
        return self.segmenter

    def _train(self, done: int, checkpoints: Checkpoints) -> Exception | None:
        """Returns what cut it short, once the state is on its way to the disk."""
        settings = self.recipe.train
        journal = RunJournal(self.run, done, settings.profile_steps) if cluster.is_leader() else Journal()

        def save(step: int) -> None:
            cluster.from_leader(self.run.confirm_claim)
            journal.flush()
            checkpoints.save(step, self.trainer.state, self.stopping)

        with (
            contextlib.closing(journal),
            DeferredSignals() as signals,
            progress_bar() as bar,
            StepRecorder(self._reporter(journal, bar, done)) as recorder,
        ):
            try:
                for step, (inputs, prompts) in enumerate(read_batches(self.plan[done:]), start=done + 1):
                    recorder.record(step, self.trainer.step(self.model.batch(inputs, prompts)))
                    last = step == self.total_steps
                    if last or step % (self.epoch_steps * settings.validate_every_epochs) == 0:
                        recorder.wait()
                        self._end_epoch(step, journal)

                    finished = last or self.stopping.stopped
                    signal = signals.poll(now=finished)
                    due = step % self.recipe.checkpoint.every_steps == 0 or step == self.stopping.best_step
                    if finished or signal or due:
                        recorder.wait()
                        save(step)
                    if finished or signal:
                        return Interrupted(step, signal) if signal else None
            except NotFinite as failure:
                save(failure.step - 1)
                return self._explain(failure)
        return None

    def _explain(self, failure: NotFinite) -> UserError:
        names = [example.case.name for example, _ in self.plan[failure.step - 1] or ()]
        more = f" and {len(names) - _NAMED_IMAGES} more" if len(names) > _NAMED_IMAGES else ""
        return UserError(
            f"The {failure.quantity} is not finite at step {failure.step}, in epoch "
            f"{-(-failure.step // self.epoch_steps)}, on {', '.join(names[:_NAMED_IMAGES])}{more}. The state "
            f"before that step is saved. Start a new run with --init {self.run.last_model} and a lower "
            "train.learning_rate."
        )

    def _reporter(self, journal: Journal, bar: Progress, done: int) -> Callable[[Line], None]:
        task = bar.add_task("Training", total=self.total_steps, completed=done, status="")

        def report(line: Line) -> None:
            journal.step(line)
            self._recent.append(line)
            bar.update(task, completed=line["step"], status=self._status())

        return report

    def _status(self) -> str:
        loss = statistics.fmean(line["loss"] for line in self._recent)
        speed = self.recipe.train.batch_size / statistics.median(line["seconds"] for line in self._recent)
        return f"loss {loss:.4f}, {speed:.{1 if speed >= 1 else 3}f} images/s"

    def _end_epoch(self, step: int, journal: Journal) -> None:
        epoch, examples = -(-step // self.epoch_steps), self.splits["val"]
        message, is_best = f"Epoch {epoch}/{-(-self.total_steps // self.epoch_steps)}: {self._status()}", True
        if examples:
            self.segmenter.variables = self.trainer.variables()
            monitor = self.recipe.train.monitor
            metrics = summarise(score(self.segmenter, examples, first_prompts(examples)))
            self.segmenter.variables = {}  # They may be a gathered copy.
            journal.validation({"step": step, "epoch": epoch, **metrics})
            is_best = self.stopping.update(epoch, step, metrics[monitor], self.recipe.train.patience)
            message += f", validation {monitor} {metrics[monitor]:.4f}{' (best)' if is_best else ''}"
        if is_best:
            self._save_model(self.run.best_model)
        say(message)
        if self.stopping.stopped:
            say(f"Stopping early: nothing has beaten epoch {self.stopping.best_epoch}.")

    def _save_model(self, folder: epath.Path) -> None:
        trained = self.trainer.trained()
        cluster.from_leader(self.run.confirm_claim)
        cluster.from_leader(lambda: save_model(folder, self.model, self.recipe, trained, self.seen))
