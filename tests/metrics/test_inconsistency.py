import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from mlcls.metrics import attention_inconsistency
from mlcls.transforms import HorizontalFlip, RandomAffine, Scale


def test_flip_is_the_mean_squared_difference_of_each_map(device):
    maps, other = torch.randn(2, 2, 3, 4, 5, device=device, requires_grad=True)
    result = attention_inconsistency(maps, other, HorizontalFlip())
    assert not result.requires_grad
    for b in range(2):
        for k in range(3):
            assert_close(result[b, k], F.mse_loss(maps[b, k].fliplr(), other[b, k]))


def test_scale_compares_seven_and_six_cells_at_forty_two():
    maps, other = torch.randn(2, 3, 7, 7), torch.randn(2, 3, 6, 6)
    expected = F.mse_loss(F.interpolate(maps, 42), F.interpolate(other, 42))
    assert_close(attention_inconsistency(maps, other, Scale(192 / 224)).mean(), expected)


def test_half_precision_does_not_overflow():
    maps = torch.full((1, 1, 32, 32), 500.0).half()
    assert attention_inconsistency(maps, -maps, HorizontalFlip()).item() == 1e6


@pytest.mark.parametrize("transform", [HorizontalFlip, RandomAffine(), torch.ones(1)])
def test_only_view_transforms_are_accepted(transform):
    maps = torch.randn(1, 1, 2, 2)
    with pytest.raises(TypeError, match="expected a ViewTransform"):
        attention_inconsistency(maps, maps, transform)
