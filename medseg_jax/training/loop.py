"""Steps, validation, early stopping and checkpoints, from wherever the run stands."""

import collections
import contextlib
import dataclasses
import functools
import statistics
from collections.abc import Callable, Generator

import jax
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict
from rich.progress import Progress

from medseg_jax.data.batch import Batch, Rows
from medseg_jax.data.loader import plan_batches, read_batches
from medseg_jax.data.splits import Splits
from medseg_jax.data.store import first_prompts
from medseg_jax.errors import Interrupted, UserError
from medseg_jax.evaluation.scoring import Scoring
from medseg_jax.inference.predictor import Predictor
from medseg_jax.metrics.scores import summarise
from medseg_jax.models.model import Model
from medseg_jax.models.registry import read_saved_model, save_model
from medseg_jax.runtime import cluster
from medseg_jax.runtime.console import progress_bar, say
from medseg_jax.runtime.devices import data_mesh, split_batch
from medseg_jax.runtime.threads import PREFETCH_THREADS, in_threads
from medseg_jax.training.callbacks import Callbacks
from medseg_jax.training.checkpoints import Checkpoints, EarlyStopping, restore
from medseg_jax.training.history import Line
from medseg_jax.training.journal import Journal, RunJournal
from medseg_jax.training.milestones import SCORING_STEPS, Milestone, Milestones
from medseg_jax.training.optimizer import make_optimizer
from medseg_jax.training.parts import Parts
from medseg_jax.training.recorder import NotFinite, StepRecorder
from medseg_jax.training.run import Run
from medseg_jax.training.saver import Saver, Snapshot
from medseg_jax.training.signals import DeferredSignals
from medseg_jax.training.trainer import Trainer, accumulation_steps
from medseg_nn.masks import Tree, merge

_SMOOTHING_STEPS = 20
_NAMED_IMAGES = 8
# Of a validation's logits that may wait on the devices to be measured.
_BACKLOG_BYTES = 2**28


class Loop:
    """Every process of a job runs it, and takes the same decisions at the same steps."""

    def __init__(
        self,
        run: Run,
        model: Model,
        parts: Parts,
        splits: Splits,
        seen: dict[str, list[str]],
        callbacks: Callbacks,
    ) -> None:
        recipe = model.recipe
        self.run, self.recipe, self.model, self.splits, self.seen = run, recipe, model, splits, seen
        self._callbacks = callbacks
        settings = recipe.train
        self.epoch_steps = -(-len(splits["train"]) // settings.batch_size)
        self.total_steps = settings.epochs * self.epoch_steps
        self.total_steps = min(self.total_steps, settings.max_steps or self.total_steps)
        self.plan = plan_batches(splits["train"], settings.batch_size, recipe.seed, self.total_steps)
        optimizer, mesh = (
            make_optimizer(settings, self.total_steps, self.epoch_steps, parts.optimizer),
            data_mesh(),
        )
        accumulation = accumulation_steps(settings, mesh.size)
        self.trainer = Trainer(model, optimizer, recipe.seed, mesh, accumulation, settings.sharding, parts)
        self.predictor = Predictor(model, {})  # It gets weights only while it works.
        self.stopping, self._saved_step = EarlyStopping(), 0
        self._recent: collections.deque[Line] = collections.deque(maxlen=_SMOOTHING_STEPS + SCORING_STEPS)

    def train(self) -> None:
        """Train to the end, and leave the best and the last model in the run."""
        self.trainer.state, self.stopping = restore(self.run.checkpoints, self.trainer)
        done, ending = int(self.trainer.state.step), None
        if not done:
            cluster.from_leader(lambda: self.run.allow_fresh_start(self.recipe))
        elif done == self.stopping.best_step:  # A crash may have come between a checkpoint and its model.
            self._save_model(self.run.best_model)
        if done < self.total_steps and not self.stopping.stopped:
            say(f"Resuming after step {done}." if done else "Compiling the training step.")
            with DeferredSignals() as signals:
                ending = self._take_steps(done, signals)
                cluster.gather(None)  # A launcher may end the leader, which is saving, once another has left.
        elif done:
            say(self.run.describe_finished())
        if isinstance(ending, Interrupted):
            say(f"Stopped and saved at step {ending.step}. Start the same job again to resume.")
        else:
            self._save_model(self.run.last_model)
        if ending:
            raise ending

    def best_predictor(self) -> Predictor:
        """The predictor that validated, already compiled. It and its model now have the best weights."""
        variables = flatten_dict(self.trainer.variables())
        best = flatten_dict(read_saved_model(self.run.best_model).variables)
        trained = {path: best[path] for path in flatten_dict(self.trainer.trained())}
        variables |= {path: jax.device_put(leaf, variables[path].sharding) for path, leaf in trained.items()}
        self.predictor.variables = unflatten_dict(variables)
        self.model.variables = {
            **self.model.variables,
            **merge(self.model.variables, unflatten_dict(trained)),
        }
        return self.predictor

    def _take_steps(self, done: int, signals: DeferredSignals) -> BaseException | None:
        """Returns what cut it short, once the state is on the disk.

        This thread only starts work on the devices. Others fetch batches, log, score and save.
        """
        with contextlib.ExitStack() as stack:
            journal, saver = self._open_files(done, stack)
            bar = stack.enter_context(progress_bar())
            recorder = stack.enter_context(StepRecorder(self._reporter(journal, bar, done)))
            milestones = Milestones(recorder, functools.partial(self._conclude, journal, saver))
            batches = stack.enter_context(contextlib.closing(self._batches(done)))
            self._saved_step = done
            try:
                for step, batch in enumerate(batches, start=done + 1):
                    recorder.record(step, self.trainer.step(batch))
                    saver.raise_failure()
                    signal = signals.poll(now=step == self.total_steps)
                    self._after(step, milestones, is_last=bool(signal) or step == self.total_steps)
                    self._callbacks.report_steps(step)
                    if signal or self.stopping.stopped:
                        return Interrupted(step, signal) if signal else None
            except NotFinite as failure:
                last_good = failure.step - 1
                milestones.conclude_up_to(last_good)
                self._conclude(journal, saver, Milestone(last_good, self.trainer.snapshot(), must_save=True))
                return self._explain(failure)
        return None

    def _open_files(self, done: int, stack: contextlib.ExitStack) -> tuple[Journal, Saver]:
        if not cluster.is_leader():
            return Journal(), stack.enter_context(Saver(flush=lambda: None, write=lambda _: None))
        journal = RunJournal(self.run, done, self.recipe.train.profile_steps)
        stack.callback(journal.close)
        checkpoints = stack.enter_context(contextlib.closing(Checkpoints(self.run.checkpoints)))

        def flush() -> None:
            self.run.confirm_claim()
            journal.flush()

        def write(snapshot: Snapshot) -> None:
            state = jax.device_get(snapshot.state)
            checkpoints.save(state, snapshot.stopping)
            if snapshot.step == snapshot.stopping.best_step:
                trained = {"params": state.params, "batch_stats": state.batch_stats}
                self._write_model(self.run.best_model, self.trainer.sharded_step.unpack(trained))

        return journal, stack.enter_context(Saver(flush, write))

    def _batches(self, done: int) -> Generator[Batch, None, None]:
        def onto_devices(rows: Rows) -> Batch:
            return split_batch(self.model.batch(rows), self.trainer.mesh)

        return in_threads(onto_devices, read_batches(self.plan[done:]), PREFETCH_THREADS)

    def _after(self, step: int, milestones: Milestones, is_last: bool) -> None:
        settings, examples = self.recipe.train, self.splits["val"]
        ends_epoch = (
            step == self.total_steps or step % (self.epoch_steps * settings.validate_every_epochs) == 0
        )
        must_save = is_last or step % self.recipe.checkpoint.every_steps == 0
        scoring = self._start_validation() if ends_epoch and examples else None
        if ends_epoch or must_save:
            milestones.add(Milestone(step, self.trainer.snapshot(), must_save, ends_epoch, scoring))
        # Only a score that may end the run is waited for, so that no step is taken beyond the end.
        may_stop = self._callbacks.may_stop or self.stopping.is_out_of_patience(
            self._epoch_of(step), settings.patience
        )
        if is_last or (scoring and may_stop):
            milestones.conclude_up_to(step)
        milestones.conclude_ripe(step)

    def _start_validation(self) -> Scoring:
        examples = self.splits["val"]
        self.predictor.variables = self.trainer.variables()
        scoring = Scoring(self.predictor, examples, [first_prompts(examples)], backlog_bytes=_BACKLOG_BYTES)
        self.predictor.variables = {}  # They may be a gathered copy.
        return scoring

    def _conclude(self, journal: Journal, saver: Saver, milestone: Milestone) -> None:
        step = milestone.step
        if milestone.ends_epoch:
            self._end_epoch(step, milestone.scoring, journal)
        is_due = milestone.must_save or self.stopping.stopped or step == self.stopping.best_step
        if is_due and step > self._saved_step:
            saver.submit(
                Snapshot(step, milestone.state, dataclasses.replace(self.stopping), milestone.must_save)
            )
            self._saved_step = step

    def _epoch_of(self, step: int) -> int:
        return -(-step // self.epoch_steps)

    def _explain(self, failure: NotFinite) -> UserError:
        names = [example.case.name for example, _ in self.plan[failure.step - 1] or ()]
        more = f" and {len(names) - _NAMED_IMAGES} more" if len(names) > _NAMED_IMAGES else ""
        quantity = "loss" if failure.quantity == "loss" else "gradient, update or batch variance"
        return UserError(
            f"The {quantity} is not finite at step {failure.step}, in epoch "
            f"{self._epoch_of(failure.step)}, on {', '.join(names[:_NAMED_IMAGES])}{more}. The state "
            f"before that step is saved. Start a new run with `init={self.run.last_model}` and a lower "
            "train.learning_rate."
        )

    def _reporter(self, journal: Journal, bar: Progress, done: int) -> Callable[[Line], None]:
        task = bar.add_task("Training", total=self.total_steps, completed=done, status="")

        def report(line: Line) -> None:
            journal.step(line)
            self._callbacks.note_step(line)
            self._recent.append(line)
            bar.update(task, completed=line["step"], status=self._status(line["step"]))

        return report

    def _status(self, step: int) -> str:
        lines = [line for line in self._recent.copy() if line["step"] <= step][-_SMOOTHING_STEPS:]
        loss = statistics.fmean(line["loss"] for line in lines)
        speed = self.recipe.train.batch_size / statistics.median(line["seconds"] for line in lines)
        return f"loss {loss:.4f}, {speed:.{1 if speed >= 1 else 3}f} images/s"

    def _end_epoch(self, step: int, scoring: Scoring | None, journal: Journal) -> None:
        epoch, settings = self._epoch_of(step), self.recipe.train
        message = f"Epoch {epoch}/{self._epoch_of(self.total_steps)}: {self._status(step)}"
        if scoring:
            metrics, monitor = summarise(scoring.scores()[0]), settings.monitor
            journal.validation(line := {"step": step, "epoch": epoch, **metrics})
            is_best = self.stopping.update(epoch, step, metrics[monitor], settings.patience)
            message += f", validation {monitor} {metrics[monitor]:.4f}{' (best)' if is_best else ''}"
        else:
            self.stopping.best_epoch, self.stopping.best_step = epoch, step
        say(message)
        if self.stopping.stopped:
            say(f"Stopping early: nothing has beaten epoch {self.stopping.best_epoch}.")
        if scoring and self._callbacks.asks_to_stop(line):
            self.stopping.stopped = True
            say("Stopping early, as the callback asks.")

    def _save_model(self, folder: epath.Path) -> None:
        trained = self.trainer.trained()
        cluster.from_leader(lambda: self._write_model(folder, trained))

    def _write_model(self, folder: epath.Path, trained: Tree) -> None:
        self.run.confirm_claim()
        save_model(folder, self.model, self.recipe, trained, self.seen, self.run.folder)
