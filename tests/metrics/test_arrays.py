import inspect

import numpy as np
import pandas as pd
import pytest
import torch

from mlcls import metrics
from mlcls.transforms import HorizontalFlip

RANDOM = np.random.default_rng(0)
SCORES, TARGET = RANDOM.normal(size=(20, 3)), RANDOM.integers(2, size=(20, 3))
MAPS = RANDOM.normal(size=(1, 3, 4, 4))


def accumulated(form):
    accumulator = metrics.MultiLabelMetrics(3, threshold=form(SCORES[0]))
    accumulator.update(form(SCORES), form(TARGET), indices=form(np.arange(20)))
    return dict(accumulator.compute())


def on_pair(function):
    return lambda form: function(form(SCORES), form(TARGET))


CALLS = {
    "MultiLabelMetrics": accumulated,
    "attention_inconsistency": lambda form: metrics.attention_inconsistency(
        form(MAPS), form(MAPS), HorizontalFlip()
    ),
    "calibrate": lambda form: on_pair(metrics.calibrate)(form)(form(SCORES)),
    "paired_bootstrap": lambda form: metrics.paired_bootstrap(
        form(SCORES), form(-SCORES), form(TARGET), num_resamples=5
    ),
    "pointing_game": lambda form: metrics.pointing_game(
        form(MAPS), [form(np.array([[0, 0, 5, 8]]))], [form(np.array([1]))], image_size=(8, 8)
    ),
    "predict_labels": lambda form: [
        dict(row) for row in metrics.predict_labels(form(SCORES), ["a", "b", "c"])
    ],
    "top_k_accuracy": lambda form: metrics.top_k_accuracy(form(SCORES), form(TARGET.argmax(1))),
}
# Any other function takes scores and targets, so a new one joins by itself.
for name, function in inspect.getmembers(metrics, inspect.isfunction):
    if name in metrics.__all__:
        CALLS.setdefault(name, on_pair(function))

FORMS = {
    "plain": np.copy,
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "read-only": lambda array: np.broadcast_to(array, array.shape),
    "big-endian": lambda array: array.astype(array.dtype.newbyteorder(">")),
    "unsigned": lambda array: array.astype(np.uint16 if array.dtype.kind == "i" else float),
    "pandas": lambda array: {1: pd.Series, 2: pd.DataFrame}.get(array.ndim, np.copy)(array),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", CALLS)
def test_arrays_give_what_tensors_give(name, form):
    expected = CALLS[name](torch.tensor)
    torch.testing.assert_close(CALLS[name](FORMS[form]), expected, rtol=0, atol=0, equal_nan=True)


def test_arrays_that_are_not_plain_numbers_are_explained():
    with pytest.raises(TypeError, match="target to hold numbers"):
        metrics.roc_auc(SCORES, pd.DataFrame(TARGET).assign(id="photo.jpg"))
    with pytest.raises(ValueError, match="target without masked values"):
        metrics.roc_auc(SCORES, np.ma.masked_array(TARGET, SCORES > 1))
