"""The accuracy of every method, trained by the same code as the examples."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "examples"))
