import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from mlcls.labels import word_vectors


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("vectors") / "vectors.txt"

    def read(lines, names, **options):
        path.write_text("\n".join(lines) + "\n", encoding="utf-8")
        return word_vectors(path, names, **options)

    return read


@given(
    table=arrays(
        np.float32,
        st.tuples(st.just(4), st.integers(1, 5)),
        elements=st.floats(width=32, allow_nan=False, allow_infinity=False),
    ),
    order=st.permutations(range(4)),
    header=st.booleans(),
    separator=st.sampled_from([" ", "\t", "  "]),
)
def test_written_vectors_come_back_exactly(read, table, order, header, separator):
    tokens = ["1990", "nan", "猫", '"']
    lines = [separator.join([tokens[row], *map(repr, table[row].tolist())]) for row in range(4)]
    lines = [f"4 {table.shape[1]}"] * header + lines
    vectors = read(lines, [tokens[row] for row in order[:3]])
    torch.testing.assert_close(vectors, torch.from_numpy(table[order[:3]]), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "tokens", "chosen"),
    [
        ("Apple", ["apple", "APPLE", "Apple"], 2),
        ("apple", ["Apple", "apple"], 1),
        ("APPLE", ["Apple", "apple"], 1),
        ("paris", ["Paris", "PARIS"], 0),
        ("cat", ["cat-", "_cat", "cats", "cat", "cat"], 3),
        ("hot dog", ["hot", "dog", "hot_dog"], 2),
        ("hot_dog", ["hot", "hot-dog", "dog"], 1),
        ("hot dog", ["hot_dog", "hot dog", "hot"], 1),
        ("hot", ["hot dog", "hot"], 1),
        ("New York", ["new_york", "New_York"], 1),
        ("route 66", ["route", "66", "route 66"], 2),
        ("to infinity", ["to", "to infinity"], 1),
        ("vitamin e", ["vitamin", "vitamin e"], 1),
        ("cat", [". . .", "\x85", "\u00a0", "a\u2028b", "at a@b.org", "cat"], 5),
        ("cafe\u0301", ["cafe", "café"], 1),
        ("St. Bernard", ["st.", "bernard", "/c/en/st_bernard"], 2),
        ("St. Bernard", ["st_bernard", "St._Bernard"], 1),
        ("St. Bernard", ["st_bernard", "St_Bernard"], 1),
        ("Jack-in-the-box", ["jack", "in", "the", "box", "jack_in_box"], 4),
        ("Adam’s apple", ["apple", "adam's_apple"], 1),
        ("hot dog", ["/c/de/hot_dog", "/c/en/hot_dog"], 1),
    ],
)
def test_which_token_a_name_gets(read, name, tokens, chosen):
    lines = [f"{token} {row}.0 0.5" for row, token in enumerate(tokens)]
    assert read(lines, [name]).tolist() == [[chosen, 0.5]]


def test_the_mean_of_words_and_of_hyphenated_parts(read):
    lines = ["red 1 0", "wine 3 8", "glass 8 1", "t-shirt 5 2", "t 9 9", "shirt 9 9"]
    names = ["Red wine  glass", "red_t-shirt", "wine-red glass", "red - wine"]
    assert read(lines, names).tolist() == [[4, 3], [3, 1], [5, 2.5], [2, 4]]


def test_punctuation_is_dropped_only_where_the_file_lacks_it(read):
    lines = ["st. 2 0", "st 9 9", "cat 0 4", "dog 4 2", "a 2 2", "cat/dog/emu 9 9", "cat,dog 9 9"]
    names = ["St. cat", "cat (dog)", "cat & dog", "cat/dog", "dog's cat", "cat A"]
    assert read(lines, names).tolist() == [[1, 2], [2, 3], [2, 3], [2, 3], [2, 3], [1, 3]]
    with pytest.raises(ValueError, match=r"'C\+\+', '&'"):
        read(["c 1 2"], ["C++", "&"])


@pytest.mark.parametrize("token", [b"caf\xc3", b"caf \xe2\x80"])
def test_an_undecodable_token_is_skipped(tmp_path, token):
    path = tmp_path / "vectors.txt"
    path.write_bytes(token + b" 9.0 9.0\ncat 1 2\n" + token + b" 9.0 9.0\n")
    assert word_vectors(path, ["cat"]).tolist() == [[1, 2]]
    with pytest.raises(ValueError, match=r"1 of 1: 'caf'.*skipped in line 1: expected UTF-8"):
        word_vectors(path, ["caf"])


def test_an_alias_replaces_the_name(read):
    lines = ["mouse 9 9", "computer 1 0", "pointer 0 1"]
    assert read(lines, ["mouse"], aliases={"mouse": "computer pointer"}).tolist() == [[0.5, 0.5]]


def test_numberbatch_in_another_language(read):
    lines = ["2 2", "/c/en/chat 1 2", "/c/fr/chat 3 4"]
    assert read(lines, ["chat"], language="fr").tolist() == [[3, 4]]


def test_all_missing_words_are_listed(read):
    with pytest.raises(ValueError, match=r"3 of 4: 'emu', 'hot dog' \(lacks 'hot'\), '-';"):
        read(["dog 1 2"], ["emu", "dog", "hot dog", "-"])


@pytest.mark.parametrize("name", ["cat", "dog"], ids=["unwanted", "wanted"])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("dog", "3 numbers.*got 0"),
        ("dog 0.1 0.2", "got 2"),
        ("dog 0.1  0.2", "got 2"),
        ("dog 0.1 0.2 0.3 0.4", "got 4"),
        ("dog 0.1 0.2 0.3 emu 0.1 0.2 0.3", "got 7"),
        ("dog 0.1 0.2 0.3emu 0.1 0.2 0.3", "got 6"),
    ],
)
def test_malformed_lines(read, line, message, name):
    with pytest.raises(ValueError, match=rf"vectors\.txt, line 2: .*{message}"):
        read(["cat 1 2 3", line, "yak 1 2 3"], [name])


@pytest.mark.parametrize("value", ["1e39", "1.2.3", "-", "oops", "0,1", "nan", "-inf"])
def test_a_wanted_number_must_be_a_float32(read, value):
    with pytest.raises(ValueError, match=f"line 2: .*'{value}'"):
        read(["cat 1 2", f"dog 1 {value}"], ["dog"])


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["3 2", "cat 1 2", "dog 3 4"], "line 3: expected the 3 vectors.*got 2"),
        (["1 3", "cat 1 2"], "line 2: expected a token and 3 numbers"),
        (["My vectors", "cat 1 2"], "line 1: .*title"),
        (["cat,1,2"], "line 1: .*separated by spaces"),
    ],
)
def test_first_lines_that_do_not_fit(read, lines, message):
    with pytest.raises(ValueError, match=message):
        read(lines, ["cat"])
