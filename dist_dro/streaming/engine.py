"""Scan, reduce, select and replay.

Every objective's gradient is a weighted sum of loss gradients at points around the rows, with the weights
held constant. This module computes that sum in bounded memory, for any points and any weights.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from dist_dro.streaming.batch import Batch, Cloud, spans
from dist_dro.streaming.reduce import Selection, select

_TABLE_CHUNKS = 256  # a table of losses holds this many chunks, at 8 bytes a point
_LARGEST_TABLE = 2**25
_GRAPH_CHUNKS = 2  # the most that one row may fill and still keep its graph
# A scan costs about a third of a forward and backward pass, so it pays while it saves more than a third of them.
_SCAN_PAYS_BELOW = 0.65


@dataclass(frozen=True)
class Weighing:
    """An objective's verdict on some rows. All but `weights` is `[rows]`, and equal on the group's ranks."""

    values: Tensor
    weights: Tensor  # [rows, this rank's samples]
    diagnostics: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Plan:
    """Which points, and which weights: `weigh(losses, rows)` gets this rank's share of those rows' losses."""

    cloud: Cloud
    weigh: Callable[[Tensor, slice], Weighing]

    @staticmethod
    def at(points: Tensor) -> "Plan":
        """The plain loss at one point for each row."""
        return Plan(Cloud.of_one(points), lambda losses, rows: Weighing(losses[:, 0], torch.ones_like(losses)))


@dataclass(frozen=True)
class Outcome:
    per_row: dict[str, Tensor]  # "value" and the diagnostics, for the group's rows
    survivors: Tensor  # how many, on this rank


@dataclass(frozen=True)
class Engine:
    """One step of a plan on a batch.

    `backward` takes the weighted sum of a chunk's losses; without it only the values are computed.
    """

    batch: Batch
    plan: Plan
    tolerance: float
    backward: Callable[[Tensor], None] | None

    def run(self, survival: float | None) -> Outcome:
        """`survival` is the share of samples that survived the last step. It sets the speed, not the result."""
        batch, size = self.batch, self.plan.cloud.size
        # The largest share, so that all ranks of the group cut the rows alike and meet in the same collectives.
        share = -(-size // batch.group.size)
        can_keep_graph = self.backward is not None and share <= _GRAPH_CHUNKS * batch.chunk
        outcomes = []
        done = 0
        if can_keep_graph and survival is None:  # measure it on the first rows
            done = min(len(batch), max(1, batch.chunk // share))
            outcomes.append(self._in_one_pass(slice(0, done)))
            survival = float(batch.group.sum(outcomes[0].survivors.clone())) / (done * size)
        if can_keep_graph and survival is not None and survival > _SCAN_PAYS_BELOW:
            process, points = self._in_one_pass, batch.chunk
        else:
            process, points = self._scan_and_replay, min(_TABLE_CHUNKS * batch.chunk, _LARGEST_TABLE)
        for rows in spans(len(batch) - done, points // share):
            outcomes.append(process(slice(done + rows.start, done + rows.stop)))
        return Outcome(
            {name: torch.cat([outcome.per_row[name] for outcome in outcomes]) for name in outcomes[0].per_row},
            torch.stack([outcome.survivors for outcome in outcomes]).sum(),
        )

    def _scan_and_replay(self, rows: slice) -> Outcome:
        batch, cloud = self.batch, self.plan.cloud
        weighing, selection = self._weigh(batch.scan(cloud, rows), rows)
        if self.backward is not None:
            first_sample = batch.group.share(cloud.size).start
            survivors = selection.survivors.nonzero()
            for chunk in spans(len(survivors), batch.chunk):
                row, sample = survivors[chunk].unbind(1)
                with torch.enable_grad():
                    losses = batch.losses(cloud, row + rows.start, sample + first_sample)
                    self.backward(losses.dot(weighing.weights[row, sample].to(losses.dtype)))
        return _outcome(weighing, selection)

    def _in_one_pass(self, rows: slice) -> Outcome:
        """Keep the scan's graph and go backward through it, which is cheaper when most samples survive."""
        assert self.backward is not None
        batch, cloud = self.batch, self.plan.cloud
        samples = batch.indices(batch.group.share(cloud.size))
        if not len(samples):
            return self._scan_and_replay(rows)
        with torch.enable_grad():
            losses = batch.losses(cloud, batch.indices(rows)[:, None], samples[None])
        weighing, selection = self._weigh(batch.checked(losses, rows), rows)
        with torch.enable_grad():
            self.backward((losses * (weighing.weights * selection.survivors).to(losses.dtype)).sum())
        return _outcome(weighing, selection)

    def _weigh(self, losses: Tensor, rows: slice) -> tuple[Weighing, Selection]:
        weighing = self.plan.weigh(losses, rows)
        if self.plan.cloud.size == 1:
            return weighing, Selection.of_all(weighing.weights)
        return weighing, select(weighing.weights, self.tolerance, self.batch.group)


def _outcome(weighing: Weighing, selection: Selection) -> Outcome:
    per_row = {
        "value": weighing.values,
        "effective_samples": selection.effective_samples,
        "dropped_weight": selection.dropped_weight,
        **weighing.diagnostics,
    }
    return Outcome(per_row, selection.survivors.count_nonzero())
