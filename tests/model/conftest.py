import shutil
from pathlib import Path

import pytest

from tests.model.saves import FORMAT_1


@pytest.fixture
def saved(tmp_path):
    return Path(shutil.copytree(FORMAT_1, tmp_path / "saved"))
