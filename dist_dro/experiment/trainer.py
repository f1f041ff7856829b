"""`dist-dro train`: one run, from its settings to its finished folder."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

import dist_dro as dro
from dist_dro.evaluation.metrics import Evaluator
from dist_dro.experiment.checkpoints import read_newest_checkpoint, write_checkpoint
from dist_dro.experiment.data import Preprocessing
from dist_dro.experiment.learner import Learner
from dist_dro.experiment.parsing import Settings
from dist_dro.experiment.run_folder import Manifest, RunFolder
from dist_dro.experiment.summary import comparison, headline_names
from dist_dro.experiment.tracking import Tracker
from dist_dro.parallel.launch import world_of
from dist_dro.parallel.mesh import require_shards

_TESTS_PER_RUN = 50  # points on TensorBoard's test curves


def run_training(settings: Settings) -> None:
    config = settings.config
    accelerator = dro.make_accelerator(mixed_precision=config.mixed_precision)
    # A step streams any number of rows, so an update's batches go in as one and need no division.
    accelerator.gradient_accumulation_steps = 1
    try:
        Trainer(settings, accelerator).run()
    finally:
        accelerator.state.destroy_process_group()


class Trainer:
    """Every rank holds all rows and takes its share of each batch. Only the first touches the run folder."""

    def __init__(self, settings: Settings, accelerator: Accelerator) -> None:
        self.settings = settings
        self.config = config = settings.config
        self.say = accelerator.print
        self.world = world_of(accelerator)
        require_shards(config.sample_shards, self.world.size)
        with self.world.failing_together():
            data = config.data.read()
        if len(set(self.world.gather_objects(data.checksum()))) > 1:
            raise dro.InputError("the ranks read different data: give every node the same files")
        preprocessing = Preprocessing.fit(data, one_scale=config.data.one_scale)
        self.manifest = Manifest(preprocessing, data.checksum())
        dtype, device = config.torch_dtype, accelerator.device
        self.x, self.test_x = (preprocessing.inputs(x, dtype).to(device) for x in (data.train_x, data.test_x))
        self.y, self.test_y = (preprocessing.targets(y, dtype).to(device) for y in (data.train_y, data.test_y))
        self.learner = Learner(config, preprocessing, accelerator)
        self.evaluator = Evaluator(self.learner.model, preprocessing.loss, self.world)
        self.folder = RunFolder(Path(config.out).expanduser() if config.out else _default_folder(settings))
        self.rows_per_step = config.batch_size * config.gradient_accumulation_steps
        self.steps_per_epoch = -(-len(self.x) // self.rows_per_step)
        self.steps = config.epochs * self.steps_per_epoch

    def run(self) -> None:
        try:
            self.world.on_first(lambda: self.folder.claim(self.settings, self.manifest))
            metrics = self.world.on_first(self.folder.read_metrics)
            if metrics is None:
                metrics = self._train_and_test()
            else:
                self.say(f"The run in {self.folder.path} is finished already.")
        finally:
            self.folder.release()
        self.say(comparison({self.folder.path: metrics}))

    def _train_and_test(self) -> dict[str, float]:
        config, shards = self.config, self.config.sample_shards
        self.say(
            f"{config.objective}\n{type(config.data).__name__}: {len(self.x):,} training rows. "
            f"Mesh: {self.world.size // shards} x {shards} (data groups x sample shards) on {self.x.device.type}.",
            flush=True,
        )
        if state := self.world.on_first(lambda: read_newest_checkpoint(self.folder.checkpoints)):
            self.learner.load_state_dict(state)
            self.say(f"Resuming after step {self.learner.progress.step} of {self.steps}.", flush=True)
        step = self.learner.progress.step
        tracker = Tracker(self.folder.tensorboard, step=step, steps=self.steps, writes=self.world.rank == 0)
        with closing(tracker):
            headline = headline_names(classifies=bool(self.manifest.preprocessing.classes))
            tracker.hyperparameters(self.settings.identity, [f"final/{name}" for name in headline])
            self._train(tracker)
            tracker.end_training()
            self.world.on_first(lambda: self.folder.write_model(self.learner.model))
            metrics = self._test()
            tracker.log(self.steps, "final", metrics)
        metrics |= {
            "steps": self.steps,
            "train_seconds": self.learner.progress.train_seconds,
            "test_rows": len(self.test_x),
            "attack_radius": float(np.max(config.test_ball.radius)),
            "attack_steps": config.evaluation.steps,
            "attack_samples": config.evaluation.samples,
        }
        self.world.on_first(lambda: self.folder.write_metrics(metrics))
        return metrics

    def _train(self, tracker: Tracker) -> None:
        config, learner, progress = self.config, self.learner, self.learner.progress
        test_every = max(1, config.epochs // _TESTS_PER_RUN) * self.steps_per_epoch
        saved_at = time.monotonic()
        for rows in self._batches_from(progress.step):
            started = time.monotonic()
            tracker.stepped(self._update(rows))
            step, is_last = progress.step, progress.step == self.steps
            if step == 1 or step % config.log_every == 0 or is_last:
                tracker.log_steps(step)
                clean = self.evaluator.clean(self.x[rows], self.y[rows])
                tracker.log(step, "train", _named("clean", clean) | {"learning_rate": learner.learning_rate})
            if step % test_every == 0 or is_last:
                tracker.log(step, "test", self.evaluator.clean(self.test_x, self.test_y))
            if config.scheduler_interval == "step" or step % self.steps_per_epoch == 0:
                learner.step_scheduler()
            progress.train_seconds += time.monotonic() - started
            is_due = time.monotonic() - saved_at >= 60 * config.checkpoint_minutes
            if self.world.max(self.x.new_tensor([is_due])) or is_last:  # the ranks' clocks differ
                tracker.flush()
                self.world.on_first(
                    lambda: write_checkpoint(self.folder.checkpoints, progress.step, learner.state_dict())
                )
                saved_at = time.monotonic()

    def _batches_from(self, step: int) -> Iterator[Tensor]:
        """Each global batch's rows. An epoch's order depends only on the seed, so a run resumes anywhere."""
        first_epoch, done = divmod(step, self.steps_per_epoch)
        for epoch in range(first_epoch, self.config.epochs):
            order = np.random.default_rng([self.config.seed, epoch]).permutation(len(self.x))
            yield from torch.as_tensor(order, device=self.x.device).split(self.rows_per_step)[done:]
            done = 0

    def _update(self, rows: Tensor) -> dro.Result:
        own = rows[self.world.share(len(rows))]
        try:
            return self.learner.update(self.x[own], self.y[own], rows=len(rows))
        except dro.NonFiniteLossError as error:
            raise dro.DistDROError(
                f"the loss is NaN or infinite at training row {int(rows[error.row]) + 1}, "
                f"step {self.learner.progress.step + 1}: check that row's values and the learning rate"
            ) from error

    def _test(self) -> dict[str, float]:
        ball, options, rows = self.config.test_ball, self.config.evaluation, (self.test_x, self.test_y)
        self.say(f"Testing on {len(self.test_x):,} rows in the {ball}.", flush=True)
        self.learner.model.eval()
        return {
            **_named("test", self.evaluator.clean(*rows)),
            **_named("adversarial", self.evaluator.attacked(*rows, ball, options.steps)),
            **_named("robust", self.evaluator.sampled(*rows, ball, options.samples, self.config.seed)),
        }


def _named(prefix: str, metrics: dict[str, float]) -> dict[str, float]:
    return {f"{prefix}_{name}": value for name, value in metrics.items()}


def _default_folder(settings: Settings) -> Path:
    """The same configuration finds its folder again, and another gets its own."""
    digest = hashlib.sha256(repr(sorted(settings.identity.items())).encode()).hexdigest()[:8]
    return Path("runs", f"{type(settings.config.data).__name__}-{type(settings.config.objective).__name__}-{digest}")
