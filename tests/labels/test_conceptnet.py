import csv
import json
import warnings
from itertools import permutations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mlcls.labels import conceptnet_graph

DETAILS = json.dumps({"sources": [{"contributor": "/s/test"}], "weight": 2.0})


def assertion(start, end):
    return f"/a/[/r/RelatedTo/,{start}/,{end}/]\t/r/RelatedTo\t{start}\t{end}\t{DETAILS}"


GOOD = assertion("/c/en/cat", "/c/en/dog")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "assertions.csv"


@pytest.fixture(params=["file", "pairs"])
def source(request, path):
    def make(*pairs):
        if request.param == "pairs":
            return iter(pairs)
        path.write_text("".join(f"{assertion(*pair)}\n" for pair in pairs), encoding="utf-8")
        return path

    return make


@given(st.lists(st.tuples(*[st.sampled_from("abcxy")] * 2)))
def test_matches_a_loop(pairs):
    expected = torch.zeros(3, 3)
    for (i, first), (j, second) in permutations(enumerate("abc"), 2):
        if holding := [pair for pair in pairs if first in pair]:
            expected[i, j] = sum(second in pair for pair in holding) / len(holding)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.testing.assert_close(conceptnet_graph(pairs, ["a", "b", "c"]), expected)


def test_matches_whole_terms_of_one_language_in_any_sense(source):
    pairs = source(
        ("/c/en/cat/n/wn/animal", "/c/en/dog/n"),
        ("/c/en/cat", "/c/fr/chat"),
        ("/c/en/cat/v", "/c/en/cat/n"),
        ("/c/en/cat", "http://example.org/c/en/dog"),
        ("/c/en/cat_food", "/c/en/hot_dog"),
        ("/c/en/cats", "/c/en/dogma"),
        ("/c/ro/cat", "/c/enm/dog"),
    )
    assert conceptnet_graph(pairs, ["cat", "dog"]).tolist() == [[0, 0.25], [1, 0]]


def test_another_language_with_decomposed_accents(source):
    pairs = source(("/c/fr/café", "/c/fr/the\u0301"), ("/c/en/café", "/c/en/tea"))
    graph = conceptnet_graph(pairs, ["Cafe\u0301", "THÉ"], language="fr")
    assert graph.tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize("name", ["hot dog", "Hot-Dog", "hot_dog", " hot\u00a0 dog "])
def test_spellings_of_names_and_of_pairs(name):
    for pairs, names in [
        ([("/c/en/hot_dog", "bun")], [name, "bun"]),
        (np.array([(name, "bun")]), ["hot dog", "bun"]),
    ]:
        assert conceptnet_graph(pairs, names).tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize(
    ("name", "term"),
    [
        ("St. Bernard", "st_bernard"),
        ("Adam’s apple", "adam's_apple"),
        ("yellow lady's slipper (flower)", "yellow_lady's_slipper_flower"),
        ("jack-o'-lantern", "jack_o_lantern"),
        ("Jack-in-the-box", "jack_in_box"),
        ("O'Hare", "o_hare"),
        ("U.S. flag", "u.s_flag"),
        ("3.5 mm jack", "3.5_mm_jack"),
        ("salt & pepper", "salt_pepper"),
        ("TV/monitor", "tv_monitor"),
        ("Straße", "strasse"),
        ("हिन्दी!", "हिन्दी"),
    ],
)
def test_a_name_finds_the_term_that_conceptnet_makes_of_it(source, name, term):
    graph = conceptnet_graph(source((f"/c/en/{term}", "/c/en/dog")), [name, "dog"])
    assert graph.tolist() == [[0, 1], [1, 0]]


def test_punctuation_in_pairs():
    pairs = [("St. Bernard", "dog!"), ("/c/fr/dog", "x")]
    assert conceptnet_graph(pairs, ["st bernard", "dog"]).tolist() == [[0, 1], [1, 0]]


def test_names_that_the_source_tells_apart_stay_apart():
    pairs = [("vitamin A", "C"), ("vitamin", "A-"), ("A", "x")]
    with pytest.warns(UserWarning, match=r"\['C\+\+'\]"):
        graph = conceptnet_graph(pairs, ["vitamin A", "C", "vitamin", "A-", "A", "C++"])
    assert graph.nonzero().tolist() == [[0, 1], [1, 0], [2, 3], [3, 2]]


def test_labels_that_share_a_term_share_neighbours(source):
    pairs = source(("/c/en/tv", "/c/en/sofa"), ("/c/en/tv", "/c/en/news"))
    graph = conceptnet_graph(pairs, ["tv", "sofa", "tvmonitor"], aliases={"tvmonitor": "TV"})
    assert graph.tolist() == [[0, 0.5, 0], [1, 0, 1], [0, 0.5, 0]]


def test_warns_of_unseen_labels_but_not_of_isolated_ones(source):
    with pytest.warns(UserWarning, match=r"2 of the 3 labels.*\['emu', 'yak'\]") as caught:
        graph = conceptnet_graph(source(("/c/en/cat", "/c/en/pet")), ["emu", "cat", "yak"])
    assert caught[0].filename == __file__
    assert not graph.any()


def test_a_file_that_holds_no_label_is_refused(path):
    path.write_text(GOOD)
    with pytest.raises(ValueError, match=r"2 of the 2 labels.*language='fr'"):
        conceptnet_graph(path, ["cat", "dog"], language="fr")


def test_a_file_written_by_a_table_library(path):
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter="\t").writerow(GOOD.split("\t"))
    assert conceptnet_graph(path, ["cat", "dog"]).tolist() == [[0, 1], [1, 0]]


def test_padded_cells(path):
    path.write_text(GOOD.replace("\t", " \t "))
    assert conceptnet_graph(path, ["cat", "dog"]).tolist() == [[0, 1], [1, 0]]


def test_every_cut_through_the_last_line_is_found(path):
    for length in range(1, len(GOOD)):
        path.write_text(f"{GOOD}\n\n{GOOD[:length]}")
        with pytest.raises(ValueError, match=r"assertions\.csv, line 3: expected"):
            conceptnet_graph(path, ["cat", "dog"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("cat\trelatedto\tdog", r"got 3 in .*\(head, tail\) pairs"),
        (GOOD + GOOD, "got 9"),
        (GOOD.replace("\t", ","), "another separator"),
        (GOOD.upper(), "URI '/a/…'"),
        (GOOD[:-3], "whole JSON object"),
        (assertion("", "/c/en/dog"), "two terms"),
        ("uri\trelation\tstart\tend\tjson", "header"),
    ],
)
def test_malformed_lines(path, line, message):
    path.write_text(f"{GOOD}\n{line}\n{GOOD}\n")
    with pytest.raises(ValueError, match=rf"assertions\.csv, line 2: .*{message}"):
        conceptnet_graph(path, ["emu"])


@pytest.mark.parametrize("pair", [("cat", "IsA", "pet"), "ab", ("cat", None)])
def test_malformed_pairs(pair):
    with pytest.raises(ValueError, match="pair of strings at index 1"):
        conceptnet_graph([("a", "b"), pair], ["a", "b"])


def test_progress_over_pairs(capsys):
    conceptnet_graph([("a", "b")] * 3, ["a", "b"], progress=True)
    assert "3/3" in capsys.readouterr().err
