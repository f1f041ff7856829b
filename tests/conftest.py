import pytest
import torch

from tests.ranks import Ranks, forget_accelerate_settings
from tests.reference import AVILA

torch.set_num_threads(1)


@pytest.fixture(scope="session")
def ranks():
    """Worlds by their size. Each starts when first used."""
    worlds = {size: Ranks(size) for size in (2, 3, 4)}
    yield worlds
    for world in worlds.values():
        world.stop()


@pytest.fixture(autouse=True)
def _clean_accelerate():
    yield
    forget_accelerate_settings()


@pytest.fixture
def avila():
    if not AVILA.is_dir():
        pytest.skip(f"the Avila files are not in {AVILA}")
    return AVILA
