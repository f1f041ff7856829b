"""Testing a run's model: at the end of its training, and again with `dist-dro evaluate`."""

import hashlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np
from accelerate import Accelerator
from torch import Tensor, nn
from tqdm import tqdm

import dist_dro as dro
from dist_dro.experiment.config import Config
from dist_dro.experiment.data import Preprocessing
from dist_dro.experiment.parsing import parse
from dist_dro.experiment.run_folder import RunFolder
from dist_dro.experiment.summary import described
from dist_dro.parallel.launch import world_of
from dist_dro.parallel.watch import Watch


@dataclass(frozen=True)
class Tester:
    config: Config
    preprocessing: Preprocessing
    accelerator: Accelerator
    stop: Event

    def findings(self, model: nn.Module, x: Tensor, y: Tensor, balls: Sequence[dro.Ball]) -> list[dict[str, Any]]:
        """For each ball, what a file in the run's `evaluations/` holds."""
        options, ranks = self.config.evaluation, self.accelerator.num_processes
        x, y = x[: options.rows], y[: options.rows]
        is_quiet = not (self.accelerator.is_main_process and (sys.stderr.isatty() or len(x) > 1000))
        with tqdm(total=len(x), desc="testing", unit="row", disable=is_quiet, leave=False, mininterval=1) as bar:
            found = dro.evaluate(
                model,
                (x, y),
                balls,
                options,
                loss_fn=self.preprocessing.loss,
                accelerator=self.accelerator,
                seed=self.config.seed,
                progress=lambda rows: bar.update(min(rows * ranks, len(x) - bar.n)),
                stop=self.stop,
            )
        settings = {"validation": self.config.validation, "test_rows": len(x), "attack_steps": options.steps}
        return [
            {
                "ball": str(own.ball),
                "metrics": own.metrics
                | settings
                | {"attack_samples": options.samples, "attack_radius": float(np.max(own.ball.radius))},
                "attacks": own.attacks,
                "classes": self.preprocessing.classes,
                "confusion": None if own.confusion is None else own.confusion.tolist(),
                "survivors": None if own.survivors is None else own.survivors.tolist(),
            }
            for own in found
        ]

    def lipschitz(self, model: nn.Module, x: Tensor) -> dict[str, float]:
        if not self.config.evaluation.lipschitz:
            return {}
        bounds = world_of(self.accelerator).on_first(lambda: dro.lipschitz_bounds(model, x[:2048]))
        return {"lipschitz_lower": bounds.lower, "lipschitz_upper": bounds.upper}


def evaluate_run(path: Path, radii: Sequence[float], overrides: Sequence[str]) -> None:
    run, folder = dro.load(path), RunFolder(path.expanduser())
    settings, stored = (parse(["--config", str(folder.config), *more]) for more in (overrides, []))
    for key in settings.identity | stored.identity:
        if settings.identity.get(key) != stored.identity.get(key) and not key.startswith(
            ("evaluation.", "data.", "seed")
        ):
            raise dro.InputError(f"{key} belongs to the training: only evaluation, data and seed can be set here")
    config, accelerator = settings.config, dro.make_accelerator(mixed_precision="no")
    balls = [replace(config.test_ball, radius=radius) for radius in sorted(set(radii))] or [config.test_ball]
    with Watch(world := world_of(accelerator)) as watch:
        with world.failing_together():
            data = config.data.read().validating(config.validation)
            if data.checksum() != folder.read_manifest().data_checksum:
                raise dro.InputError(f"the data is not that of the run in {path}")
        x = run.preprocessing.inputs(data.test_x, config.torch_dtype).to(accelerator.device)
        y = run.preprocessing.targets(data.test_y, config.torch_dtype).to(accelerator.device)
        tester, model = Tester(config, run.preprocessing, accelerator, watch.stop), run.model.to(accelerator.device)
        lipschitz, findings = tester.lipschitz(model, x), tester.findings(model, x, y, balls)
        for own in findings:
            own["metrics"] |= lipschitz
        if world.rank == 0:
            print(described(findings), flush=True)
        name = hashlib.sha256(repr((settings.identity, balls)).encode()).hexdigest()[:8]
        file = world.on_first(lambda: folder.write_evaluation(name, findings))
        if world.rank == 0:
            print(f"\nSaved in {file}")
    accelerator.state.destroy_process_group()
