"""Linear regression by ERM and by Sinkhorn DRO, tested on rows with Gaussian and Laplace noise.

The sizes and the objective's constants are those of the Nested-SGD authors' experiment.
"""

import argparse

import torch
from torch import Tensor, nn

import dist_dro as dro

FEATURES, TRAIN_ROWS, TEST_ROWS = 10, 3000, 500
NOISES = [("no", 0.0), *((law, std) for law in ("Gaussian", "Laplace") for std in (0.1, 0.2, 0.5, 1.0))]


def sinkhorn(inner: dro.Exact | dro.NestedSGD) -> dro.SinkhornDRO:
    return dro.SinkhornDRO(0.8, 1.0, dro.Gaussian(8, std=0.2), dro.ChiSquare(), dro.NormCost(p=2, power=1), inner)


OBJECTIVES = {"ERM": dro.ERM(), "Nested-SGD": sinkhorn(dro.NestedSGD(5, 8)), "Exact": sinkhorn(dro.Exact())}


def squared_error(output: Tensor, target: Tensor) -> Tensor:
    return (output[:, 0] - target).square()


def trained(objective: dro.Objective, x: Tensor, y: Tensor, epochs: int, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    model = nn.Linear(FEATURES, 1)
    robust = dro.robustify(model, squared_error, objective, seed=seed)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    scheduler = dro.RobbinsMonro(optimizer)
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(64):
            optimizer.zero_grad()
            robust.backward(x[rows], y[rows])
            optimizer.step()
        scheduler.step()
    return model.requires_grad_(False)


def errors(seed: int, epochs: int) -> Tensor:
    """`[noises, objectives]`. All objectives see the same rows and the same test noise."""
    torch.manual_seed(1000 + seed)
    x, truth = torch.randn(TRAIN_ROWS + TEST_ROWS, FEATURES), torch.randn(FEATURES)
    y = x @ truth + 0.1 * torch.randn(len(x))
    laws = {"Gaussian": torch.distributions.Normal(0.0, 1.0), "Laplace": torch.distributions.Laplace(0.0, 0.5**0.5)}
    tests = [x[TRAIN_ROWS:] + (std and std * laws[law].sample((TEST_ROWS, FEATURES))) for law, std in NOISES]
    models = [trained(objective, x[:TRAIN_ROWS], y[:TRAIN_ROWS], epochs, seed) for objective in OBJECTIVES.values()]
    return torch.tensor([[squared_error(model(rows), y[TRAIN_ROWS:]).mean() for model in models] for rows in tests])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--epochs", type=int, default=20)
    options = parser.parse_args()
    table = torch.stack([errors(seed, options.epochs) for seed in range(options.seeds)])
    print(f"Mean squared test error over {options.seeds} seeds (and the seeds in which it is the least)\n")
    print(f"| test noise, std | {' | '.join(OBJECTIVES)} |\n|{'---|' * (len(OBJECTIVES) + 1)}")
    for (law, std), found in zip(NOISES, table.unbind(1), strict=True):
        wins = found.argmin(1).bincount(minlength=len(OBJECTIVES))
        cells = (f"{mean:.3f} ({count})" for mean, count in zip(found.mean(0), wins, strict=True))
        print(f"| {f'{law}, {std}' if std else 'none'} | {' | '.join(cells)} |")
