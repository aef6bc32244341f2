"""What the two file readers have in common."""

import gzip
import tracemalloc
import zlib
from collections.abc import Callable
from typing import NamedTuple

import pytest

from mlcls.labels import conceptnet_graph, word_vectors
from mlcls.labels._lines import MAX_LINE_BYTES

NAMES = ["cat", "café"]


class Format(NamedTuple):
    read: Callable
    text: str
    filler: str
    expected: list


FORMATS = [
    Format(
        conceptnet_graph,
        "/a/1\t/r/IsA\t/c/en/cat\t/c/en/pet\t{}\n/a/2\t/r/AtLocation\t/c/en/cat\t/c/en/café\t{}\n",
        "/a/3\t/r/IsA\t/c/en/word%d\t/c/en/thing\t{}\n",
        [[0, 0.5], [1, 0]],
    ),
    Format(word_vectors, "cat 1 2\ncafé 3 4\n", "word%d 0.125 0.25\n", [[1, 2], [3, 4]]),
]

pytestmark = pytest.mark.parametrize("kind", FORMATS, ids=["conceptnet", "vectors"])


@pytest.fixture(params=["data.txt", "data.txt.gz"])
def save(request, tmp_path):
    def save(data):
        data = data.encode() if isinstance(data, str) else data
        path = tmp_path / request.param
        path.write_bytes(gzip.compress(data, 1) if path.suffix == ".gz" else data)
        return path

    return save


def filler(kind, count):
    return "".join(kind.filler % index for index in range(count))


def peak_memory(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda text: text, id="clean"),
        pytest.param(lambda text: "\ufeff" + text, id="bom"),
        pytest.param(lambda text: "\ufeff\r\n" + text, id="bom-on-a-blank-line"),
        pytest.param(lambda text: text.replace("\n", "\r\n"), id="crlf"),
        pytest.param(lambda text: text.replace("\n", "\r"), id="cr"),
        pytest.param(lambda text: "\n" + text.replace("\n", "\n \t\n\n"), id="blank-lines"),
        pytest.param(lambda text: text.replace("\n", " \t \r\n"), id="trailing-spaces"),
        pytest.param(str.rstrip, id="no-final-newline"),
    ],
)
def test_files_as_they_get_saved(kind, save, change):
    assert kind.read(str(save(change(kind.text))), NAMES).tolist() == kind.expected


def test_line_numbers_stay_exact_far_into_a_file(kind, save):
    before = (filler(kind, 20_000) + "\n").replace("\n", "\r\n").encode()
    with pytest.raises(ValueError, match=r"data\.txt(\.gz)?, line 20002: expected"):
        kind.read(save(before + b"broken\r\n" + kind.text.encode()), NAMES)
    with pytest.raises(ValueError, match="line 20003: expected UTF-8 text, got the byte 0xe9"):
        kind.read(save(before + kind.text.encode("cp1252")), NAMES)


def test_utf16(kind, save):
    with pytest.raises(ValueError, match=r"line 1: .*save the file as UTF-8"):
        kind.read(save(kind.text.encode("utf-16")), NAMES)


def test_an_empty_file(kind, save):
    with pytest.raises(ValueError, match="empty file"):
        kind.read(save("\n"), NAMES)


def test_the_longest_line_allowed(kind, save):
    first, second = kind.text.splitlines()
    path = save(f"{first.ljust(MAX_LINE_BYTES)}\r\n{second}")
    assert kind.read(path, NAMES).tolist() == kind.expected
    with pytest.raises(ValueError, match="line 1: expected at most 1,000,000 bytes"):
        kind.read(save(f"{first.ljust(MAX_LINE_BYTES + 1)}\r\n{second}"), NAMES)


def test_an_endless_line_is_refused_without_being_held(kind, save):
    path = save(kind.text + "x" * (20 * MAX_LINE_BYTES))

    def refuse():
        with pytest.raises(ValueError, match="line 3: expected at most"):
            kind.read(path, NAMES)

    assert peak_memory(refuse) < 5 * MAX_LINE_BYTES


def test_memory_does_not_grow_with_the_file(kind, save):
    def peak(count):
        path = save(filler(kind, count) + kind.text)
        return peak_memory(lambda: kind.read(path, NAMES))

    assert peak(12_000) < peak(3_000) + 100_000


def test_a_cut_download(kind, tmp_path):
    cut = gzip.compress(filler(kind, 5000).encode())[:-2000]
    whole_lines = zlib.decompressobj(wbits=31).decompress(cut).count(b"\n")
    path = tmp_path / "data.gz"
    path.write_bytes(cut)
    with pytest.raises(ValueError, match=rf"data\.gz, line {whole_lines + 1}: .*download"):
        kind.read(path, NAMES)


def test_a_name_that_does_not_fit_the_compression(kind, tmp_path):
    (tmp_path / "plain.gz").write_bytes(kind.text.encode())
    with pytest.raises(ValueError, match=r"drop \.gz"):
        kind.read(tmp_path / "plain.gz", NAMES)
    (tmp_path / "packed.txt").write_bytes(gzip.compress(kind.text.encode()))
    with pytest.raises(ValueError, match=r"name it \*\.gz"):
        kind.read(tmp_path / "packed.txt", NAMES)


def test_progress_only_on_request(kind, save, capsys):
    path = save(kind.text)
    kind.read(path, NAMES)
    assert capsys.readouterr().err == ""
    assert kind.read(path, NAMES, progress=True).tolist() == kind.expected
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"aliases": {"cats": "pet"}}, ValueError, "got 'cats'; the nearest is 'cat'"),
        ({"aliases": {"cat": ["pet", "kitten"]}}, ValueError, "one word or phrase"),
        ({"aliases": ["pet"]}, TypeError, "map names to phrases"),
        ({"language": "English"}, ValueError, "such as 'en'"),
    ],
)
def test_options_are_checked_before_the_file_is_opened(kind, tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        kind.read(tmp_path / "absent.txt", NAMES, **options)
