"""Evaluation: the papers' metrics, thresholds, and a test of whether a gain is real."""

from mlcls.metrics.accumulator import MultiLabelMetrics
from mlcls.metrics.ranking import average_precision, mean_average_precision
from mlcls.metrics.report import Report
from mlcls.metrics.summary import multilabel_metrics

__all__ = [
    "MultiLabelMetrics",
    "Report",
    "average_precision",
    "mean_average_precision",
    "multilabel_metrics",
]
