import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mlcls.labels import stratified_split

pytestmark = pytest.mark.filterwarnings("error")


def long_tailed(images, classes=30):
    return (torch.rand(images, classes) < 0.5 / torch.arange(1, classes + 1) ** 1.3).float()


def is_partition(parts, images):
    is_sorted = all(torch.equal(part, part.sort().values) for part in parts)
    return is_sorted and sorted(torch.cat(parts).tolist()) == list(range(images))


@settings(max_examples=12)
@given(st.integers(5, 80), st.lists(st.integers(1, 4), min_size=1, max_size=4))
def test_every_image_is_in_one_part_of_the_size_asked_for(images, weights):
    fractions = np.array(weights) / sum(weights)
    parts = stratified_split(long_tailed(images, 3), fractions)
    assert is_partition(parts, images)
    for part, fraction in zip(parts, fractions, strict=True):
        assert len(part) > 0
        assert abs(len(part) - fraction * images) < (1 if min(fractions) * images >= 1 else 2)


@pytest.mark.parametrize("fractions", [[0.8, 0.1, 0.1], [0.2] * 5])
def test_each_class_is_within_two_images_of_its_share(fractions):
    targets = long_tailed(5000)
    for part, fraction in zip(stratified_split(targets, fractions), fractions, strict=True):
        assert (targets[part].sum(0) - fraction * targets.sum(0)).abs().max() <= 2


def test_a_rare_class_reaches_the_small_parts():
    targets = torch.cat([long_tailed(300, 5), torch.eye(100)[:, :20].repeat(3, 1)], dim=1)
    for part in stratified_split(targets, [0.8, 0.1, 0.1]):
        assert targets[part, 5:].sum(0).tolist() == [1] * 20


@pytest.mark.parametrize("seed", range(8))
def test_finds_a_planted_split_in_which_every_class_is_everywhere(seed):
    one_in_each_part = torch.randint(5, (3, 10), generator=torch.Generator().manual_seed(seed))
    targets = torch.nn.functional.one_hot(one_in_each_part, 5).transpose(1, 2).flatten(0, 1)
    for part in stratified_split(targets, [1 / 3] * 3, seed=seed):
        assert len(part) == 5
        assert targets[part].any(0).all()


@given(st.integers(0, 1000))
def test_no_part_stays_empty_when_every_class_is_rare(seed):
    parts = stratified_split(torch.eye(4), [0.7, 0.1, 0.1, 0.1], seed=seed)
    assert [len(part) for part in parts] == [1] * 4


def test_ends_where_no_split_has_every_class_everywhere():
    triangle = torch.tensor([[1, 1, 0], [0, 1, 1], [1, 0, 1]])
    assert sorted(map(len, stratified_split(triangle, [0.5, 0.5]))) == [1, 2]


@pytest.mark.parametrize("container", [list, np.array, torch.tensor, pd.Series])
def test_groups_stay_whole_and_sizes_within_one_percent(container):
    targets, fractions = long_tailed(3000), [0.7, 0.15, 0.15]
    groups = np.random.default_rng(0).zipf(1.3, 3000) % 100_000  # The largest has a quarter.
    parts = stratified_split(targets, fractions, groups=container(groups.tolist()))
    assert is_partition(parts, 3000)
    assert sum(len(set(groups[part.numpy()])) for part in parts) == len(set(groups))
    for part, fraction in zip(parts, fractions, strict=True):
        assert len(part) == pytest.approx(3000 * fraction, rel=0.01)
        assert targets[part].any(0).all()
        torch.testing.assert_close(
            targets[part, :3].mean(0), targets[:, :3].mean(0), rtol=0.1, atol=0
        )


def test_a_few_large_groups_are_fitted_to_the_sizes():
    groups = np.repeat(list("abcdefgh"), [310, 170, 120, 130, 70, 110, 50, 40])
    parts = stratified_split(long_tailed(1000, 3), [0.6, 0.2, 0.2], groups=groups)
    assert [len(part) for part in parts] == [600, 200, 200]


def test_groups_too_large_for_the_sizes_draw_a_warning():
    with pytest.warns(UserWarning, match=r"\[98, 1, 1\] images in place of \[80, 10, 10\]"):
        stratified_split(torch.ones(100, 1), [0.8, 0.1, 0.1], groups=[0] * 98 + [1, 2])


def test_the_seed_alone_decides(device):
    targets, state = long_tailed(200, 4), torch.get_rng_state()
    unknown = targets.where(targets.bool() | (torch.arange(200) % 2 == 0)[:, None], -1)
    first, _ = stratified_split(targets, [0.5, 0.5])
    for same in [targets.to(device), targets.bool().numpy(), unknown, 0.9 * targets + 0.05]:
        assert torch.equal(stratified_split(same, [0.5, 0.5])[0], first)
    assert not torch.equal(stratified_split(targets, [0.5, 0.5], seed=1)[0], first)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"fractions": [0.8, 0.1]}, ValueError, "sum to 1"),
        ({"fractions": [1.5, -0.5]}, ValueError, "above 0"),
        ({"fractions": 0.8}, ValueError, "one for each part"),
        ({"fractions": [0.2] * 5}, ValueError, "at least 5 images"),
        ({"groups": "abcd"}, TypeError, "group of each image"),
        ({"groups": [1, 2]}, ValueError, "expected 4 groups"),
        ({"groups": [1] * 4}, ValueError, "at least 2 groups"),
        ({"groups": np.array([1, 2, np.nan, 2])}, ValueError, "nan.* in row 2"),
        ({"groups": ["a", "b", "", ""]}, ValueError, "'' in row 2"),
        ({"targets": torch.tensor([0, 1, 2, 1])}, ValueError, r"\(N, K\)"),
        ({"targets": torch.full((4, 1), 2)}, ValueError, "target of 2"),
        ({"targets": torch.full((4, 1), torch.nan)}, ValueError, "got NaN"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        stratified_split(**{"targets": torch.ones(4, 2), "fractions": [0.5, 0.5], **arguments})
