"""Figures. They need matplotlib: `pip install "mlcls[plot]"`.

Each function takes tensors on any device, with or without gradient, and returns a matplotlib
`Figure`. Save it with `savefig`, or end a notebook cell with it. Neither pyplot nor a display is
used, so there is nothing to close.
"""

from mlcls.plot.charts import average_precision, label_graph
from mlcls.plot.gallery import worst_errors
from mlcls.plot.locations import boxes
from mlcls.plot.overlays import attention_views, consistency, heatmaps

__all__ = [
    "attention_views",
    "average_precision",
    "boxes",
    "consistency",
    "heatmaps",
    "label_graph",
    "worst_errors",
]
