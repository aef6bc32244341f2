"""Results as Markdown tables."""

import statistics
from collections.abc import Sequence

from torch import Tensor

from benchmarks.accuracy.search import Result
from benchmarks.measure import table_head, table_row
from examples.recipes.steps import UNKNOWN
from mlcls.metrics import mean_average_precision, paired_bootstrap


def map_table(
    title: str, results: Sequence[Result], baseline: Result, target: Tensor, **extra: str
) -> str:
    """Test mAP and its gain over the baseline. `extra` names more of the runs' figures."""
    rows = []
    for result in results:
        scores = [
            100 * mean_average_precision(run["logits"], target, ignore_index=UNKNOWN)
            for run in result.runs
        ]
        spread = f" ± {statistics.stdev(scores):.1f}" if len(scores) > 1 else ""
        cells = [f"{statistics.mean(scores):.1f}{spread}", _map_gain(result, baseline, target)]
        rows.append([*_start(result), *cells, *(f"{result.mean(key):.3g}" for key in extra)])
    return _table(title, ["Test mAP", f"Against {baseline.name}", *extra.values()], rows)


def _map_gain(result: Result, baseline: Result, target: Tensor) -> str:
    if result is baseline:
        return ""
    ours, theirs = ([run["logits"] for run in side.runs] for side in (result, baseline))
    gain = paired_bootstrap(ours, theirs, target, ignore_index=UNKNOWN)
    return _interval(*(100 * value for value in gain))


def _interval(difference: float, low: float, high: float) -> str:
    return f"{difference:+.1f} ({low:+.1f} to {high:+.1f})".replace("-", "−")


def _start(result: Result) -> list[str]:
    return [result.name, f"{result.lr:g}", f"{100 * result.mean('validation'):.1f}"]


def _table(title: str, columns: list[str], rows: list[list[str]]) -> str:
    head = table_head("Method", "Learning rate", "Validation", *columns)
    return "\n".join([f"### {title}\n", head, *map(table_row, rows)])
