"""Steps, validation, early stopping and checkpoints, from wherever the run stands."""

import collections
import statistics
from collections.abc import Callable

from flax.traverse_util import flatten_dict, unflatten_dict
from rich.progress import Progress

from medseg_jax.console import progress_bar, say
from medseg_jax.data.loader import training_batches
from medseg_jax.data.splits import Splits
from medseg_jax.devices import data_mesh, replicate
from medseg_jax.evaluator import first_prompts, score
from medseg_jax.metrics import summarise
from medseg_jax.models.protocol import Model
from medseg_jax.saved_model import read_saved_model, save_model
from medseg_jax.segmenter import Segmenter
from medseg_jax.settings import Recipe
from medseg_jax.training.checkpoints import Checkpoints, EarlyStopping
from medseg_jax.training.history import Line, Log, StepRecorder
from medseg_jax.training.optimizer import make_optimizer
from medseg_jax.training.run import Run
from medseg_jax.training.signals import Interrupted, deferred_signals
from medseg_jax.training.trainer import Trainer, accumulation_steps

_SMOOTHING_STEPS = 20


class Loop:
    def __init__(
        self, run: Run, recipe: Recipe, model: Model, splits: Splits, seen: dict[str, list[str]]
    ) -> None:
        self.run, self.recipe, self.model, self.splits, self.seen = run, recipe, model, splits, seen
        settings = recipe.train
        self.epoch_steps = -(-len(splits["train"]) // settings.batch_size)
        self.total_steps = settings.epochs * self.epoch_steps
        self.total_steps = min(self.total_steps, settings.max_steps or self.total_steps)
        optimizer, mesh = make_optimizer(settings, self.total_steps, self.epoch_steps), data_mesh()
        self.trainer = Trainer(model, optimizer, recipe.seed, mesh, accumulation_steps(settings, mesh.size))
        self.segmenter = Segmenter(model, recipe, self.trainer.variables())
        self.stopping = EarlyStopping()
        self._recent: collections.deque[Line] = collections.deque(maxlen=_SMOOTHING_STEPS)

    def finish(self) -> None:
        """Train to the end, and leave the best and the last model in the run."""
        with Checkpoints(self.run.folder / "checkpoints") as checkpoints:
            self.trainer.state, self.stopping = checkpoints.restore(self.trainer.state)
            done = int(self.trainer.state.step)
            if done < self.total_steps and not self.stopping.stopped:
                say(f"Resuming after step {done}." if done else "Compiling the training step.")
                self._train(range(done, self.total_steps), checkpoints)
        save_model(self.run.last_model, self.model, self.recipe, self.trainer.trained(), self.seen)

    def best_segmenter(self) -> Segmenter:
        """The segmenter that validated, already compiled, now with the best model's weights."""
        current = flatten_dict(self.trainer.variables())
        best = flatten_dict(read_saved_model(self.run.best_model).variables)
        variables = unflatten_dict({path: best.get(path, leaf) for path, leaf in current.items()})
        self.segmenter.variables = replicate(variables, self.segmenter.mesh)
        return self.segmenter

    def _train(self, steps: range, checkpoints: Checkpoints) -> None:
        history, validation = Log(self.run.history, steps.start), Log(self.run.validation, steps.start)
        batches = training_batches(
            self.splits["train"], self.recipe.train.batch_size, self.recipe.seed, steps
        )
        with (
            deferred_signals() as signals,
            progress_bar() as bar,
            StepRecorder(self._reporter(history, bar, steps)) as recorder,
        ):
            for step, (inputs, prompts) in enumerate(batches, start=steps.start + 1):
                recorder.record(step, self.trainer.step(self.model.batch(inputs, prompts)))
                if (
                    step % (self.epoch_steps * self.recipe.train.validate_every_epochs) == 0
                    or step == steps.stop
                ):
                    recorder.wait()
                    self._end_epoch(step, validation)

                finished, signalled = step == steps.stop or self.stopping.stopped, bool(signals)
                if finished or signalled or step % self.recipe.checkpoint.every_steps == 0:
                    recorder.wait()
                    history.flush()
                    validation.flush()
                    checkpoints.save(step, self.trainer.state, self.stopping)
                if finished:
                    return
                if signalled:
                    raise Interrupted(step, signals[0])

    def _reporter(self, history: Log, bar: Progress, steps: range) -> Callable[[Line], None]:
        task = bar.add_task("Training", total=steps.stop, completed=steps.start, status="")

        def report(line: Line) -> None:
            history.append(line)
            self._recent.append(line)
            bar.update(task, completed=line["step"], status=self._status())

        return report

    def _status(self) -> str:
        loss = statistics.fmean(line["loss"] for line in self._recent)
        speed = self.recipe.train.batch_size / statistics.median(line["seconds"] for line in self._recent)
        return f"loss {loss:.4f}, {speed:.1f} images/s"

    def _end_epoch(self, step: int, validation: Log) -> None:
        epoch, examples = -(-step // self.epoch_steps), self.splits["val"]
        message, is_best = f"Epoch {epoch}/{-(-self.total_steps // self.epoch_steps)}: {self._status()}", True
        if examples:
            self.segmenter.variables = self.trainer.variables()
            monitor = self.recipe.train.monitor
            metrics = summarise(score(self.segmenter, examples, first_prompts(examples)))
            validation.append({"step": step, "epoch": epoch, **metrics})
            is_best = self.stopping.update(epoch, metrics[monitor], self.recipe.train.patience)
            message += f", validation {monitor} {metrics[monitor]:.4f}{' (best)' if is_best else ''}"
        if is_best:
            save_model(self.run.best_model, self.model, self.recipe, self.trainer.trained(), self.seen)
        say(message)
        if self.stopping.stopped:
            say(f"Stopping early: nothing has beaten epoch {self.stopping.best_epoch}.")
