import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image

# A contract of import-linter, which the tests do not need.
collect_ignore = ["private_modules.py"]

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

# The tensors are tiny, and the suite runs one worker per core.
torch.set_num_threads(1)


def pytest_collection_modifyitems(config, items):
    if not torch.cuda.is_available():
        on_gpu = [item for item in items if item.get_closest_marker("cuda")]
        items[:] = [item for item in items if not item.get_closest_marker("cuda")]
        config.hook.pytest_deselected(items=on_gpu)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    # Convolutions use TF32 by default, whose ten bits are too few to compare with the CPU.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield torch.device(request.param)


@pytest.fixture
def saved(tmp_path):
    """A copy of a saved model's folder."""
    return Path(shutil.copytree(Path(__file__).parent / "fixtures" / "format1", tmp_path / "saved"))


@pytest.fixture
def photos(tmp_path):
    """Seven small files, all different."""
    rng, paths = np.random.default_rng(1), [tmp_path / f"{number}.png" for number in range(7)]
    for path in paths:
        Image.fromarray(rng.integers(256, size=(3, 5, 3), dtype=np.uint8)).save(path)
    return paths
