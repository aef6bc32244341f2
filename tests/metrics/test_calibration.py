import math
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from torch.testing import assert_close

from mlcls.metrics import Calibration, average_precision, calibrate
from tests.metrics.oracles import evaluations, has_both_labels, known_columns, simulated
from tests.support import no_host_reads


def platt_targets(labels):
    positives, negatives = (labels == 1).sum(), (labels == 0).sum()
    return np.where(labels == 1, (positives + 1) / (positives + 2), 1 / (negatives + 2))


def sklearn_platt(scores, labels):
    """A soft target is a positive and a negative row with those weights."""
    soft = platt_targets(labels)
    model = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-12)
    sides = np.repeat([1, 0], len(scores))
    model.fit(np.tile(scores, 2)[:, None], sides, sample_weight=np.r_[soft, 1 - soft])
    return model.coef_.item(), model.intercept_.item()


def fits(calibration):
    return torch.stack([calibration.scale, calibration.bias], dim=1).numpy()


def test_equals_scikit_learn_on_common_rare_and_separable_classes():
    target = (torch.arange(400)[:, None] < torch.tensor([200, 20, 1, 30])).long()
    scores = torch.randn(400, 4).double() + torch.tensor([1, 2, 3, 50]) * target
    target[-50:, :2] = -1
    expected = [sklearn_platt(*column) for column in known_columns(scores, target)]
    exact = calibrate(scores, target, ignore_index=-1, shrink=False)
    np.testing.assert_allclose(fits(exact), expected, 1e-3)
    shared = calibrate(scores, target, ignore_index=-1, per_class=False)
    (pooled,) = known_columns(scores.reshape(-1, 1), target.reshape(-1, 1))
    np.testing.assert_allclose(fits(shared), [sklearn_platt(*pooled)] * 4, 1e-3)


def test_undoes_a_known_distortion():
    true_logits = 2 * torch.randn(40_000, 2) - 1
    distorted = torch.tensor([0.25, 3]) * true_logits + torch.tensor([2, -40])
    calibration = calibrate(distorted, true_logits.sigmoid().bernoulli())
    assert (calibration(distorted).sigmoid() - true_logits.sigmoid()).abs().max() < 0.015


@pytest.mark.filterwarnings("ignore:no positives", "error::RuntimeWarning")
@given(evaluations(infinite=True), st.sampled_from([1e-20, 1, 1e20]), st.booleans())
def test_stays_finite_keeps_the_ranking_and_matches_the_frequency(case, unit, shrink):
    scores, target = unit * case[0].double(), case[1]
    assume(has_both_labels(target[scores.isfinite()]))
    with torch.inference_mode():
        calibration = calibrate(scores, target, shrink=shrink, ignore_index=-1, from_logits=True)
    assert np.isfinite(fits(calibration)).all()
    logits = calibration(scores)
    in_order = logits.gather(0, scores.argsort(0))
    assert (in_order[1:] >= in_order[:-1]).all()
    for values, labels in known_columns(logits, target):
        values, labels = values[np.isfinite(values)], labels[np.isfinite(values)]
        if len(set(labels)) == 2 and not shrink:  # the bias is at its optimum
            probabilities = torch.tensor(values).sigmoid()
            assert probabilities.mean() == pytest.approx(platt_targets(labels).mean(), abs=1e-4)


def test_a_class_that_is_ranked_backwards_is_flattened_and_keeps_its_ap():
    target = torch.rand(200, 1) < 0.2
    scores = torch.randn(200, 1) - 3 * target
    logits = calibrate(scores, target)(scores)
    assert (logits.sigmoid() - target.float().mean()).abs().max() < 0.02
    assert average_precision(logits, target) == average_precision(scores, target)


@pytest.mark.parametrize("scores", [[5.0, 5.0], [1e-44, 0.0], [-7.0, -7.000001]])
def test_rounding_noise_is_not_magnified(scores):
    logits = torch.tensor(scores)[:, None]
    calibration = calibrate(logits, torch.tensor([[1], [0]]), shrink=False, from_logits=True)
    assert calibration.scale == 1
    assert_close(calibration(logits), torch.zeros(2, 1))


def test_a_class_that_lacks_a_side_is_named_and_gets_the_shared_fit():
    target = torch.stack([torch.rand(50) < 0.5, torch.zeros(50), torch.ones(50)], dim=1)
    scores = torch.randn(50, 3) + 2 * target
    with pytest.warns(UserWarning, match=r"classes 1 \('b'\), 2 \('c'\); the fit") as caught:
        calibration = calibrate(scores, target, class_names=["a", "b", "c"], shrink=False)
    assert [warning.filename for warning in caught] == [__file__]
    assert (fits(calibration)[1:] == fits(calibrate(scores, target, per_class=False))[1:]).all()


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("num_images", "num_classes", "shift", "spread"),
    [(100, 3, 0, 0), (100, 40, 2, 0), (500, 8, 0, 10)],
)
def test_comes_within_two_percent_of_the_true_log_loss(num_images, num_classes, shift, spread):
    logits, target = simulated(5000, num_classes)
    offsets, losses = shift + spread * torch.randn(num_classes), []
    for _ in range(8):
        val_logits, val_target = simulated(num_images, num_classes)
        calibration = calibrate(val_logits + offsets, val_target)
        losses.append(F.binary_cross_entropy_with_logits(calibration(logits + offsets), target))
    assert np.mean(losses) < 1.02 * F.binary_cross_entropy_with_logits(logits, target)


def test_probabilities_must_be_declared_and_give_the_fit_of_their_logits():
    logits, target = simulated(200, 4)
    with pytest.raises(ValueError, match="from_logits=False"):
        calibrate(logits.sigmoid(), target)
    declared = calibrate((logits / 3).sigmoid(), target, from_logits=False)
    np.testing.assert_allclose(fits(declared), fits(calibrate(logits / 3, target)), atol=0.02)


def test_a_shared_fit_needs_less_memory_than_its_input():
    logits, target = simulated(40_000, 50)
    tracemalloc.start()  # It sees NumPy's arrays, which hold all that grows with the input.
    calibrate(logits, target, per_class=False)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < logits.nbytes


def test_keeps_its_own_copy_of_the_values():
    values = torch.ones(2, requires_grad=True)
    calibration = Calibration(values, values)
    values.detach().zero_()
    assert calibration(torch.ones(2)).tolist() == [2, 2]
    assert not calibration.scale.requires_grad


@pytest.mark.parametrize("shape", [(2,), (3, 2), (0, 2), (4, 3, 2)])
def test_applies_to_logits_on_any_device_with_their_gradient(device, shape):
    calibration = pickle.loads(pickle.dumps(Calibration(torch.tensor([4e4, 1]), torch.ones(2))))
    logits = torch.full(shape, 2.0, dtype=torch.float16, device=device, requires_grad=True)
    with no_host_reads(device):
        calibrated = calibration(logits)
    assert_close(calibrated, torch.tensor([80_001.0, 3], device=device).expand(shape))
    assert calibrated.requires_grad
    assert calibration(logits.to("meta")).is_meta


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda ones: Calibration(-ones, ones), "above 0.* got -1 and 1 for class 0"),
        (lambda ones: Calibration(ones, ones * math.nan), "finite bias"),
        (lambda ones: Calibration(ones, ones[:1]), r"bias of shape \(2,\)"),
        (lambda ones: Calibration(ones, ones)(torch.ones(3, 1)), r"shape \(3, 2\), got \(3, 1\)"),
        (lambda ones: calibrate(ones[None] * math.nan, ones[None]), "without NaN"),
        (lambda ones: calibrate(ones[None][:0], ones[None][:0]), "at least one image"),
        (lambda ones: calibrate(2 * ones.diag(), ones.diag(), class_names=["a"]), "2 class_names"),
    ],
)
def test_bad_input(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake(torch.ones(2))
