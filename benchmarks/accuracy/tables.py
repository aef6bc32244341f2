"""Results as Markdown tables."""

import statistics
from collections.abc import Sequence

import torch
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


def accuracy_table(title: str, results: Sequence[Result], baseline: Result, target: Tensor) -> str:
    def hits(result: Result) -> Tensor:
        return 100.0 * (result.runs[0]["logits"].argmax(dim=1) == target)

    resamples = torch.randint(
        len(target), (1000, len(target)), generator=torch.Generator().manual_seed(0)
    )
    rows = []
    for result in results:
        gain = hits(result) - hits(baseline)
        low, high = gain[resamples].mean(dim=1).quantile(torch.tensor([0.025, 0.975]))
        interval = "" if result is baseline else _interval(gain.mean(), low, high)
        rows.append([*_start(result), f"{hits(result).mean():.1f}", interval])
    return _table(title, ["Test top-1", f"Against {baseline.name}"], rows)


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
