import math

import numpy as np
import pytest
import torch
from scipy import stats

from dist_dro.noise import Noise, splitmix64


def sources(count, dtype=torch.float64, name="test"):
    return Noise.named(0, name, like=torch.empty(0, dtype=dtype)).at(torch.arange(count))


def test_the_hash_is_splitmix64():
    state, expected = 1234567, []
    for _ in range(50):
        state = z = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        expected.append(z ^ z >> 31)
    assert [word % 2**64 for word in splitmix64(torch.tensor(1234567), torch.arange(50)).tolist()] == expected


@pytest.mark.parametrize(
    ("draw", "law"),
    [
        (Noise.signed, stats.uniform(-1, 2)),
        (Noise.uniform, stats.uniform()),
        (Noise.normal, stats.norm()),
        (Noise.laplace, stats.laplace()),
        (lambda noise, size: noise.gamma(size, 1.01), stats.gamma(1.01)),
        (lambda noise, size: noise.gamma(size, 1.7), stats.gamma(1.7)),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_draws_follow_their_law(draw, law, dtype):
    draws = draw(sources(40_000, dtype), 5)
    assert draws.isfinite().all()
    assert stats.kstest(draws.flatten(), law.cdf).pvalue > 1e-3


def test_values_samples_and_streams_are_uncorrelated():
    count = 100_000
    draws, other_stream = sources(count).signed(4), sources(count, name="other").signed(4)
    columns = torch.cat([draws, draws.roll(1, 0), other_stream], 1)
    assert np.abs(np.corrcoef(columns.T) - np.eye(12)).max() < 4.5 / math.sqrt(count)


def test_a_sample_can_be_rebuilt_alone():
    root, picks = Noise.named(3, "x", like=torch.empty(0)), torch.tensor([977, 3, 500])
    assert torch.equal(root.at(picks).gamma(7, 1.2), root.at(torch.arange(1000)).gamma(7, 1.2)[picks])


def test_both_precisions_draw_the_same_uniform_numbers():
    assert torch.equal(sources(1000, torch.float32).signed(9).double(), sources(1000).signed(9))
