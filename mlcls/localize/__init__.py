"""Boxes and masks from class maps, for models that were trained on image labels alone.

`class_maps` makes the maps, `refine` snaps them to edges, and `boxes` and `masks` cut them at a
threshold. `boxes` needs SciPy: `pip install "mlcls[localize]"`.
"""

from mlcls.localize.fusion import class_maps
from mlcls.localize.refinement import refine
from mlcls.localize.thresholding import boxes, masks

__all__ = ["boxes", "class_maps", "masks", "refine"]
