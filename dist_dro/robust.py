"""`robustify`: joins a model, a loss and an objective."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from threading import Event
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from dist_dro.errors import InputError, NonFiniteLossError, StepAbandoned, require_count, require_type
from dist_dro.geometry.extents import require_within
from dist_dro.geometry.parameter_sets import ParameterSet
from dist_dro.objectives.base import DualState, Objective
from dist_dro.parallel.back_ends import replica_of
from dist_dro.parallel.mesh import Mesh, Rows
from dist_dro.parallel.replica import Replica
from dist_dro.streaming.batch import Batch, spans
from dist_dro.streaming.engine import Engine, Outcome
from dist_dro.streaming.guards import require_pointwise
from dist_dro.streaming.kernels import FastKernels
from dist_dro.streaming.point_loss import LossFunction, PointLoss
from dist_dro.streaming.tuning import Tuning, trial_rows, tune

_MOST_KEPT_VALUES = 2**30


@dataclass(frozen=True)
class Result:
    """One step's outcome. All is equal on every rank but `per_example` and the two figures on collectives."""

    value: Tensor
    """The objective: the mean over all ranks' rows, as a 0-d tensor with no graph."""
    per_example: Tensor
    """The objective of each of this rank's rows."""
    diagnostics: dict[str, float]
    """Means over all rows: `effective_samples`, `replayed_share`, `dropped_weight`, and the objective's own."""
    samples: int
    """The points weighed, over all rows and ranks."""
    collective_bytes: int = 0
    collective_seconds: float = 0.0


@dataclass(frozen=True)
class WorstCase:
    """The distribution under which the objective takes this rank's rows' losses."""

    points: Tensor
    """`[rows, N, *row shape]`."""
    weights: Tensor
    """`[rows, N]`. A row's sum to 1, but for Nested-SGD's inner error and the points that `heaviest` leaves out."""


def robustify(
    model: nn.Module,
    loss_fn: LossFunction,
    objective: Objective,
    accelerator: Accelerator | None = None,
    sample_shards: int = 1,
    seed: int = 0,
    *,
    drop_tolerance: float = 1e-6,
    max_replayed: int | None = None,
    chunk_size: int | None = None,
    exact_kernels: bool = False,
    stop: Event | None = None,
) -> "Robust":
    """Train or evaluate `model` on a robust objective. Every rank calls this, with the same arguments.

    Args:
        model: Prepared by accelerate or not. It must treat rows independently and deterministically.
        loss_fn: `loss_fn(output, target)` gives one loss per row.
        objective: What is minimised.
        accelerator: Gives the ranks, mixed precision and gradient accumulation.
        sample_shards: How many ranks share their rows and split the samples. It must divide the world.
        seed: Keys all noise, with the step. The global generators are never used.
        drop_tolerance: The most weight that a row's lightest samples may have, in total, and be left out of the
            gradient. 0 keeps all. The value is never affected.
        max_replayed: The most samples that a row replays. A row with more is resampled, which adds noise to its
            gradient but no bias. By default there is no cap.
        chunk_size: Points in one pass through the model. By default it follows from the device and the model.
        exact_kernels: Run the model with torch's own kernels only, never with faster ones of equal accuracy.
        stop: Once it is set, the step under way ends early, and all ranks raise `StepAbandoned`.
    """
    require_type("model", model, nn.Module, "nn.Linear(8, 2)")
    replica = replica_of(model, loss_fn, accelerator)
    with replica.world.failing_together():
        require_type("objective", objective, Objective, "dro.ERM()")
        require_count("seed", seed, least=0)
        if not 0 <= drop_tolerance < 1:
            raise InputError(f"drop_tolerance must be in [0, 1), got {drop_tolerance!r}")
        for name, count in (("max_replayed", max_replayed), ("chunk_size", chunk_size)):
            if count is not None:
                require_count(name, count)
    settings = f"{objective!r}, {sample_shards=}, seed={seed}, {drop_tolerance=}, {max_replayed=}, {chunk_size=}"
    settings += "" if stop is None else ", a stop"
    settings = re.sub(r" at 0x[0-9a-f]+", "", settings)  # a user's function has another address on each rank
    for rank, theirs in enumerate(everyone := replica.world.gather_objects(settings)):
        if theirs != everyone[0]:
            raise InputError(f"every rank needs the same arguments, but rank 0 has {everyone[0]}; rank {rank} {theirs}")
    mesh = Mesh(replica.world, sample_shards)
    replica.start_equal()
    loss = PointLoss(replica, loss_fn)
    return Robust(loss, objective, mesh, seed, drop_tolerance, max_replayed, chunk_size, exact_kernels, stop)


@dataclass(eq=False, repr=False)
class Robust:
    """A model on a robust objective, as `robustify` makes it. Every rank makes the same calls, with its own rows."""

    loss: PointLoss
    objective: Objective
    mesh: Mesh
    seed: int
    drop_tolerance: float
    max_replayed: int | None
    chunk_size: int | None
    exact_kernels: bool
    stop: Event | None

    def __post_init__(self) -> None:
        self.step = 0
        self.dual: DualState = {}
        self._survival: float | None = None
        self._tunings: dict[object, Tuning] = {}

    @property
    def replica(self) -> Replica:
        return self.loss.replica

    @torch.inference_mode(False)
    @torch.no_grad()
    def backward(self, x: Tensor, y: Tensor) -> Result:
        """Add the objective's gradient to `.grad`, in place of a forward pass and `accelerator.backward(loss)`."""
        with self.replica.accumulating():
            result, self.dual = self._run(x, y, differentiate=True)
        result = self._with_traffic(result)
        self.step += 1
        self._survival = result.diagnostics["replayed_share"]
        return result

    @torch.inference_mode(False)
    @torch.no_grad()
    def evaluate(self, x: Tensor, y: Tensor) -> Result:
        """What `backward` would return now, with no parameter gradient and no change of state."""
        with self.replica.whole():
            return self._with_traffic(self._run(x, y, differentiate=False)[0])

    @torch.inference_mode(False)
    @torch.no_grad()
    def check(self, x: Tensor, y: Tensor) -> None:
        """Raise now what `backward` would refuse in the model or in these rows. Only a few reach the model."""
        with self.replica.whole():
            self._batch(self.objective.at(self.step, self.dual)[0], x, y, differentiate=True, sharded=False)

    @torch.no_grad()
    def project(self, parameter_set: ParameterSet) -> None:
        """Move the trainable parameters to the nearest point of the set. Call it after the optimiser's step."""
        require_type("parameter_set", parameter_set, ParameterSet, "dro.ParameterBall(10)")
        weights = {p: values for p, values in self.replica.gathered().items() if p.requires_grad}
        self.replica.assign(dict(zip(weights, parameter_set.nearest(list(weights.values())), strict=True)))

    @torch.inference_mode(False)
    @torch.no_grad()
    def worst_case(self, x: Tensor, y: Tensor, *, heaviest: int | None = None) -> WorstCase:
        """The points and weights that `backward` would use now: all N for each row, or only its `heaviest`."""
        with self.replica.whole():
            return self._worst_case(x, y, heaviest)

    def _worst_case(self, x: Tensor, y: Tensor, heaviest: int | None) -> WorstCase:
        objective, _ = self.objective.at(self.step, self.dual)
        if heaviest is not None:
            require_count("heaviest", heaviest)
        kept = min(objective.samples, heaviest or objective.samples)
        batch = self._batch(objective, x, y, differentiate=False, sharded=False)
        if (values := batch.rows.total * kept * x.shape[1:].numel()) > _MOST_KEPT_VALUES * self.mesh.world.size:
            raise InputError(f"the worst-case points would hold {values:,} values: pass fewer rows, or heaviest=K")
        weights = batch.x.new_empty(len(batch), kept, dtype=torch.promote_types(x.dtype, torch.float32))
        points = batch.x.new_empty(len(batch), kept, *x.shape[1:])
        if len(batch):
            plan = objective.plan(batch)
            for rows in spans(len(batch), batch.table_points // objective.samples):
                table = plan.weigh(batch.scan(plan.cloud, rows, plan.cost), rows).weights
                weights[rows], samples = table.topk(kept) if heaviest else (table, batch.indices(slice(0, kept)))
                points[rows] = plan.cloud.points(batch.indices(rows)[:, None], samples)
        self._sums_over_world(batch, batch.faults[:0])
        return WorstCase(points, weights)

    def state_dict(self) -> dict[str, Any]:
        """Plain numbers, equal on every rank and valid on any mesh."""
        return {"step": self.step, "seed": self.seed, "survival": self._survival, "dual": dict(self.dual)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.step, self.seed, self._survival = state["step"], state["seed"], state["survival"]
        self.dual = dict(state["dual"])

    def _run(self, x: Tensor, y: Tensor, *, differentiate: bool) -> tuple[Result, DualState]:
        objective, scheduled = self.objective.at(self.step, self.dual)
        batch = self._batch(objective, x, y, differentiate=differentiate, sharded=objective.is_sharded)

        def backward(losses: Tensor, weights: Tensor) -> None:
            # The only scaling: the shards' sums make the mean over all rows, and the ranks are then averaged.
            self.replica.backward(losses, (weights * (self.mesh.world.size / batch.rows.total)).to(losses.dtype))

        outcome = None
        if len(batch):
            plan = objective.plan(batch)
            engine = Engine(batch, plan, self.drop_tolerance, self.max_replayed, backward if differentiate else None)
            with suppress(StepAbandoned):  # by this group. The others hear of it with the means.
                outcome = engine.run(self._survival)
        means = self._means_over_world(objective, batch, outcome)
        dual = objective.learn(self.dual, means, batch.rows.total)
        dtype = torch.promote_types(x.dtype, torch.float32)
        values = x.new_empty(0) if outcome is None else outcome.per_row["value"][batch.rows.own]
        result = Result(
            value=x.new_full((), means.pop("value"), dtype=dtype),
            per_example=values.to(dtype),
            diagnostics={name: mean for name, mean in means.items() if not name.startswith("_")} | scheduled,
            samples=batch.rows.total * objective.samples,
        )
        return result, dual

    def _with_traffic(self, result: Result) -> Result:
        sent_bytes, seconds = self.mesh.world.traffic.take()
        return replace(result, collective_bytes=sent_bytes, collective_seconds=seconds)

    def _batch(self, objective: Objective, x: Tensor, y: Tensor, *, differentiate: bool, sharded: bool) -> Batch:
        require_type("x", x, Tensor, "torch.zeros(100, 8)")
        require_type("y", y, Tensor, "torch.zeros(100)")
        fault = _fault_in_rows(objective, x, y, differentiate=differentiate)
        x, y = torch.atleast_1d(x.detach(), y.detach())
        modes = tuple(module.training for module in self.replica.modules.modules())
        situation = (modes, x.shape[1:], x.dtype, x.device, y.shape[1:], y.dtype)
        census = self.mesh.census(x, y, needs_probe=fault is not None or situation not in self._tunings)
        if not any(census.counts):
            raise InputError("the batch is empty: no rank passed a row")
        if census.needs_probe:
            self._tunings[situation] = self._probe(objective, x, y, fault)
        tuning = self._tunings[situation]
        group = self.mesh.samples if sharded else self.mesh.alone
        loss = (
            replace(self.loss, fast_kernels=FastKernels())
            if tuning.fast_kernels and not self.exact_kernels
            else self.loss
        )
        rows = self.mesh.rows(x, y, census, group)
        return Batch(rows, group, loss, self.chunk_size or tuning.chunk, self.seed, self.step, self.stop)

    def _probe(self, objective: Objective, x: Tensor, y: Tensor, fault: str | None) -> Tuning:
        """Try a new situation on a few rows, where a refusal can still reach every rank."""
        tuning = None
        with self.mesh.world.failing_together():
            if fault:
                raise InputError(fault)
            if len(x):
                x, y = trial_rows(x, y)
                require_pointwise(self.loss, x, y)
                tuning = tune(self.loss, x, y)
                rows = Rows(x, y, start=0, total=len(x), own=slice(None))
                batch = Batch(rows, self.mesh.alone, self.loss, tuning.chunk, self.seed, self.step)
                plan = objective.plan(batch)
                batch.look(plan.cloud, batch.indices(slice(0, len(x))), batch.indices(slice(0, 1)), plan.cost)
        tunings = [theirs for theirs in self.mesh.world.gather_objects(tuning) if theirs]
        return Tuning(min(t.chunk for t in tunings), all(t.fast_kernels for t in tunings))

    def _means_over_world(self, objective: Objective, batch: Batch, outcome: Outcome | None) -> dict[str, float]:
        names = ("value", "effective_samples", "dropped_weight", *objective.diagnostics)
        if outcome is None:
            sums = batch.faults.new_zeros(len(names) + 1)
        else:
            own_sums = torch.stack([outcome.per_row[name] for name in names])[:, batch.rows.own].sum(1)
            sums = torch.cat([own_sums, outcome.survivors[None]])
        *totals, survivors = self._sums_over_world(batch, sums)
        means = dict(zip(names, totals, strict=True)) | {"replayed_share": survivors / objective.samples}
        return {name: total / batch.rows.total for name, total in means.items()}

    def _sums_over_world(self, batch: Batch, numbers: Tensor) -> list[float]:
        """The step's last collective, in which all ranks also hear of a stop, or of a loss that was not finite."""
        flags = batch.faults.sum(0, keepdim=True), batch.faults.new_full((1,), batch.is_stopping)
        *sums, faults, stops = self.mesh.world.sum(torch.cat([numbers, *flags])).tolist()
        if stops:
            raise StepAbandoned(f"step {self.step} was abandoned, as a rank was asked to stop")
        if faults:
            rows = self.mesh.world.gather_objects((batch.faults.nonzero()[:, 0] + batch.rows.start).tolist())
            raise NonFiniteLossError(min(chain(*rows)), self.step)
        return sums


def _fault_in_rows(objective: Objective, x: Tensor, y: Tensor, *, differentiate: bool) -> str | None:
    if x.ndim == 0 or x.shape[:1] != y.shape[:1]:
        return f"x and y need the same number of rows, but have shapes {list(x.shape)} and {list(y.shape)}"
    if not x.is_floating_point():
        return f"x must be floating point, as it is perturbed, but is {x.dtype}"
    if not (x.is_cpu or x.is_cuda):
        return f"x must be on the CPU or a CUDA device, but is on {x.device}"
    if differentiate and x.grad_fn is not None:
        return "no gradient would reach the layers that made x: put them in the model, or pass x.detach()"
    try:
        require_within(objective.bounds, x)
    except InputError as error:
        return str(error)
    return None
