"""`dist-dro train`: one run, from its settings to its finished folder."""

import hashlib
import time
from pathlib import Path
from threading import Event

import torch
from accelerate import Accelerator
from torch import Tensor

import dist_dro as dro
from dist_dro.experiment import slurm
from dist_dro.experiment.batches import Batches, Step
from dist_dro.experiment.checkpoints import read_newest_checkpoint, write_checkpoint
from dist_dro.experiment.data import Preprocessing
from dist_dro.experiment.learner import Learner
from dist_dro.experiment.parsing import Settings
from dist_dro.experiment.run_folder import Manifest, RunFolder
from dist_dro.experiment.summary import comparison, headline_names
from dist_dro.experiment.testing import Tester
from dist_dro.experiment.tracking import Tracker, tracking
from dist_dro.parallel.launch import world_of
from dist_dro.parallel.mesh import require_shards
from dist_dro.parallel.watch import Watch

_TESTS_PER_RUN = 50  # points on TensorBoard's test curves
_ROWS_AT_ONCE = 1024


def run_training(settings: Settings) -> bool:
    """Whether the run is finished. If not it was asked to stop, and has saved."""
    accelerator = dro.make_accelerator(mixed_precision=settings.config.mixed_precision)
    # A step streams any number of rows, so an update's batches go in as one and need no division.
    accelerator.gradient_accumulation_steps = 1
    with Watch(world_of(accelerator)) as watch:
        is_finished = Trainer(settings, accelerator, watch.stop).run()
        if not is_finished and not any(watch.world.gather_objects(watch.interrupted_at)):
            watch.world.on_first(slurm.requeue_own_job)
    accelerator.state.destroy_process_group()
    return is_finished


class Trainer:
    """Every rank holds all rows and takes its share of each batch. Only the first touches the run folder."""

    def __init__(self, settings: Settings, accelerator: Accelerator, stop: Event) -> None:
        self.settings = settings
        self.config = config = settings.config
        self.world = world_of(accelerator)
        require_shards(config.sample_shards, self.world.size)
        with self.world.failing_together():
            data = config.data.read().validating(config.validation)
        if len(set(self.world.gather_objects(data.checksum()))) > 1:
            raise dro.InputError("the ranks read different data: give every node the same files")
        preprocessing = Preprocessing.fit(data, one_scale=config.data.one_scale)
        self.manifest = Manifest(preprocessing, data.checksum())
        dtype, device = config.torch_dtype, accelerator.device
        self.x, self.test_x = (preprocessing.inputs(x, dtype).to(device) for x in (data.train_x, data.test_x))
        self.y, self.test_y = (preprocessing.targets(y, dtype).to(device) for y in (data.train_y, data.test_y))
        self.learner = Learner(config, preprocessing, accelerator, stop)
        config.test_ball.check(self.test_x)
        self.learner.robust.check(self.x, self.y)
        self.tester = Tester(config, preprocessing, accelerator, stop)
        self.folder = RunFolder(Path(config.out).expanduser() if config.out else _default_folder(settings))
        self.batches = Batches(
            len(self.x), config.epochs, config.batch_size, config.gradient_accumulation_steps, config.seed
        )
        self.steps = self.batches.steps
        if config.iterate == "random":
            self.steps = dro.random_iterate(self.steps, config.seed)

    def say(self, text: str) -> None:
        if self.world.rank == 0:
            print(text, flush=True)

    def run(self) -> bool:
        try:
            self.world.on_first(lambda: self.folder.claim(self.settings, self.manifest))
            metrics = self.world.on_first(self.folder.read_metrics)
            if metrics is None:
                metrics = self._train_and_test()
            else:
                self.say(f"The run in {self.folder.path} is finished already.")
        except dro.StepAbandoned:
            self.say(f"Stopped and saved after step {self.learner.progress.step}. The same command resumes.")
            return False
        finally:
            self.folder.release()
        self.say(comparison({self.folder.path: metrics}))
        return True

    def _train_and_test(self) -> dict[str, float]:
        config, shards = self.config, self.config.sample_shards
        self.say(
            f"{config.objective}\n{type(config.data).__name__}: {len(self.x):,} training rows. "
            f"Mesh: {self.world.size // shards} x {shards} (data groups x sample shards) on {self.x.device.type}"
            f"{self.learner.robust.replica.described}."
        )
        if state := self.world.on_first(lambda: read_newest_checkpoint(self.folder.checkpoints)):
            self.learner.load_state_dict(state)
            self.say(f"Resuming after step {self.learner.progress.step} of {self.steps}.")
        step = self.learner.progress.step
        with tracking(self.folder.tensorboard, step=step, steps=self.steps, writes=self.world.rank == 0) as tracker:
            headline = headline_names(classifies=bool(self.manifest.preprocessing.classes))
            tracker.hyperparameters(self.settings.identity, [f"final/{name}" for name in headline])
            self._train(tracker)
            tracker.end_training()
            weights = self.learner.weights()
            self.world.on_first(lambda: self.folder.write_model(weights))
            metrics = self._test(weights)
            tracker.log(self.steps, "final", metrics)
        metrics |= {"steps": self.steps, "train_seconds": self.learner.progress.train_seconds}
        self.world.on_first(lambda: self.folder.write_metrics(metrics))
        return metrics

    def _train(self, tracker: Tracker) -> None:
        progress, saved_at = self.learner.progress, time.monotonic()
        for step in self.batches.between(progress.step, self.steps):
            started = time.monotonic()
            try:
                self._take(step, tracker)
            except dro.StepAbandoned:
                self._save(tracker)
                raise
            progress.train_seconds += time.monotonic() - started
            is_due = time.monotonic() - saved_at >= 60 * self.config.checkpoint_minutes
            if self.world.max(self.x.new_tensor([is_due])) or progress.step == self.steps:  # the ranks' clocks differ
                self._save(tracker)
                saved_at = time.monotonic()

    def _take(self, step: Step, tracker: Tracker) -> None:
        config, learner, rows = self.config, self.learner, torch.as_tensor(step.rows, device=self.x.device)
        tracker.stepped(self._update(rows))
        done = learner.progress.step
        if done in (1, self.steps) or done % config.log_every == 0:
            tracker.log_steps(done)
            clean = self._clean(self.x[rows], self.y[rows])
            tracker.log(done, "train", _named("clean", clean) | {"learning_rate": learner.learning_rate})
        is_test_epoch = (step.epoch + 1) % max(1, config.epochs // _TESTS_PER_RUN) == 0
        if (step.ends_epoch and is_test_epoch) or done == self.steps:
            tracker.log(done, "test", self._clean(self.test_x, self.test_y))
        if config.scheduler_interval == "step" or step.ends_epoch:
            learner.step_scheduler()

    def _update(self, rows: Tensor) -> dro.Result:
        own = rows[self.world.share(len(rows))]
        try:
            return self.learner.update(self.x[own], self.y[own], rows=len(rows))
        except dro.NonFiniteLossError as error:
            raise dro.DistDROError(
                f"the loss is NaN or infinite at training row {int(rows[error.row]) + 1}, "
                f"step {self.learner.progress.step + 1}: check that row's values and the learning rate"
            ) from error

    def _save(self, tracker: Tracker) -> None:
        state, step = self.learner.state_dict(), self.learner.progress.step

        def write() -> None:
            tracker.flush()
            write_checkpoint(self.folder.checkpoints, step, state)

        self.world.on_first(write)

    @torch.no_grad()
    def _clean(self, x: Tensor, y: Tensor) -> dict[str, float]:
        own, sums = self.world.share(len(x)), x.new_zeros(2, dtype=torch.float64)
        with self.learner.robust.replica.whole():
            for rows, targets in zip(x[own].split(_ROWS_AT_ONCE), y[own].split(_ROWS_AT_ONCE), strict=True):
                output = self.learner.model(rows)
                sums[0] += self.manifest.preprocessing.loss(output, targets).sum()
                sums[1] += (output.argmax(1) == targets).sum()
        loss, accuracy = (self.world.sum(sums) / len(x)).tolist()
        return {"loss": loss} if y.is_floating_point() else {"loss": loss, "accuracy": accuracy}

    def _test(self, weights: dict[str, Tensor]) -> dict[str, float]:
        config = self.config
        self.say(f"Testing on {len(self.test_x[: config.evaluation.rows]):,} rows in the {config.test_ball}.")
        model = config.model.initialised(*self.manifest.preprocessing.shape, seed=0, dtype=config.torch_dtype)
        model.to(self.x.device).load_state_dict(weights)
        (found,) = self.tester.findings(model, self.test_x, self.test_y, [config.test_ball])
        found["metrics"] |= self.tester.lipschitz(model, self.test_x)
        self.world.on_first(lambda: self.folder.write_evaluation(self.folder.closing_test.stem, [found]))
        return dict(found["metrics"])


def _named(prefix: str, metrics: dict[str, float]) -> dict[str, float]:
    return {f"{prefix}_{name}": value for name, value in metrics.items()}


def _default_folder(settings: Settings) -> Path:
    """The same configuration finds its folder again, and another gets its own."""
    digest = hashlib.sha256(repr(sorted(settings.identity.items())).encode()).hexdigest()[:8]
    return Path("runs", f"{type(settings.config.data).__name__}-{type(settings.config.objective).__name__}-{digest}")
