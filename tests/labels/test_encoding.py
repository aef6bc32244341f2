import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.preprocessing import MultiLabelBinarizer

from mlcls.labels import from_signed, multi_hot

NAMES = ["sofa", "cat", "hot dog", "Dog"]


@given(st.lists(st.lists(st.sampled_from(NAMES), max_size=3), min_size=1))
def test_names_and_indices_agree_with_scikit_learn(rows):
    expected = torch.from_numpy(MultiLabelBinarizer(classes=NAMES).fit_transform(rows)).float()
    indices = [[NAMES.index(name) for name in row] for row in rows]
    torch.testing.assert_close(multi_hot(rows, NAMES), expected)
    torch.testing.assert_close(multi_hot(indices, NAMES), expected)


@pytest.mark.parametrize(
    "row",
    [
        {"cat", "Dog"},
        ("cat", 3),
        np.array([1, 3]),
        np.array(["cat", "Dog"]),
        torch.tensor([1, 3]),
        [torch.tensor(1), np.uint8(3)],
    ],
)
def test_rows_in_any_container(row):
    assert multi_hot(iter([row]), np.array(NAMES)).tolist() == [[0, 1, 0, 1]]


@pytest.mark.parametrize(
    "rows", [np.array([[0, 1, 0, 0], [1, 1, 0, 1]]), [[0, 0, 0]], [[0, 1], [1, 0]]]
)
def test_rows_that_are_multi_hot_already_are_refused(rows):
    with pytest.raises(ValueError, match=r"torch\.as_tensor"):
        multi_hot(rows, NAMES[: len(rows[0])])


def test_repeated_indices_and_names_are_no_multi_hot_rows():
    assert multi_hot([[0, 1, 0, 0], [2]], NAMES).tolist() == [[1, 1, 0, 0], [0, 0, 1, 0]]
    assert multi_hot([["cat", "cat"]], NAMES[:2]).tolist() == [[0, 1]]


def test_indices_into_names_that_are_numbers_in_another_order_are_refused():
    as_text = sorted(map(str, range(11)))
    with pytest.raises(ValueError, match=r"got 2, .* marks the class '10'; pass names"):
        multi_hot([[2]], as_text)
    with pytest.raises(ValueError, match=r"got 1, .* marks the class '02'"):
        multi_hot(np.array([[1]]), ["01", "02"])
    assert multi_hot([["2"]], as_text).argmax() == 3
    assert multi_hot([[2]], sorted(as_text, key=int)).argmax() == 2
    assert multi_hot([[0, 1]], ["1", "2"]).all()  # No class is called 0, so these are indices.


def test_no_images():
    assert multi_hot([], NAMES).shape == (0, 4)


@pytest.mark.parametrize(
    ("row", "error", "message"),
    [
        (["hotdog"], ValueError, "row 1, got 'hotdog'; the nearest is 'hot dog'"),
        (["DOG"], ValueError, "the nearest is 'Dog'"),
        ([" cat"], ValueError, "got ' cat'; the nearest is 'cat'"),
        ([""], ValueError, "drop empty tags"),
        (["2"], ValueError, "an index must be an int"),
        ([4], ValueError, "from 0 to 3 in row 1, got 4"),
        ([-1], ValueError, "got -1"),
        ([1.0], TypeError, "integer index"),
        (torch.tensor([True, False]), TypeError, "multi-hot already"),
        ("cat", TypeError, "split a string"),
        ({"cat": False}, TypeError, "list of labels"),
        (float("nan"), TypeError, "without labels"),
    ],
)
def test_bad_rows(row, error, message):
    with pytest.raises(error, match=message):
        multi_hot([["cat"], row], NAMES)


@pytest.mark.parametrize(
    ("names", "error", "message"),
    [
        ("cat", TypeError, "got str"),
        ({"cat", "dog"}, TypeError, "class order"),
        ({"cat": 1, "dog": 0}, TypeError, "class order"),
        (20, TypeError, "got int"),
        ([1, 2], TypeError, "strings"),
        ([], ValueError, "at least one"),
        (["cat", ""], ValueError, "blank"),
        (["cat", "dog", "cat"], ValueError, r"\['cat'\] more than once"),
    ],
)
def test_bad_names(names, error, message):
    with pytest.raises(error, match=message):
        multi_hot([[0]], names)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64, torch.float16, torch.float32])
def test_from_signed(dtype, device):
    signed = torch.tensor([[1, -1, 0]], dtype=dtype, device=device)
    assert from_signed(signed).tolist() == [[1, 0, -1]]
    assert from_signed(signed, ignore_index=255).tolist() == [[1, 0, 255]]
    assert signed.tolist() == [[1, -1, 0]]


@pytest.mark.parametrize("value", [2, 0.5, float("nan")])
def test_from_signed_points_at_other_values(value):
    with pytest.raises(ValueError, match=rf"got {value} at \(1, 0\)"):
        from_signed(np.array([[1, -1], [value, 0]]))


def test_from_signed_needs_a_marker_that_is_no_label():
    with pytest.raises(ValueError, match="outside"):
        from_signed(torch.ones(2), ignore_index=0)
    with pytest.raises(TypeError, match="clamp"):
        from_signed(torch.ones(2), ignore_index=None)


def test_a_decomposed_name_is_the_same_class():
    assert multi_hot([["cafe\u0301"], ["café"]], ["tea", "cafe\u0301"]).tolist() == [[0, 1]] * 2
