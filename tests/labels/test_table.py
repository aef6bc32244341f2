import csv
import gzip
import io
import json
import pickle
import re
import sys
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.preprocessing import MultiLabelBinarizer

from mlcls.labels import escape_cell, read_table

pytestmark = pytest.mark.filterwarnings("error")

TAGS = {"tags": "tags", "separator": "|"}
COLUMNS = {"columns": ["cat", "dog"]}
PAIRS = {"tags": "tag", "value": "seen", "separator": "|"}
CLEAN = (["007", "b é.jpg", "NA"], ["café", "hot dog"], [[1, 1], [0, 0], [0, 1]])
LAYOUTS = {
    "tags": (
        [["image", "tags"], ["007", "hot dog|café"], ["b é.jpg", ""], ["NA", "hot dog"]],
        TAGS,
    ),
    "columns": (
        [["image", "hot dog", "café"], ["007", 1, 1], ["b é.jpg", 0, 0], ["NA", 1, 0]],
        {"columns": ["café", "hot dog"]},
    ),
    "pairs": (
        [["image", "tag", "seen"]]
        + [
            [id, name, row[k]]
            for id, row in zip(CLEAN[0], CLEAN[2], strict=True)
            for k, name in [(1, "hot dog"), (0, "café")]
        ],
        PAIRS,
    ),
}


def plain(table):
    assert table.targets.dtype == torch.float32
    return table.ids, table.class_names, table.targets.tolist()


def written(rows, **options):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **options}).writerows(rows)
    return text.getvalue()


def workbook(*sheets):
    book, data = openpyxl.Workbook(write_only=True), io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(data)
    return data.getvalue()


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def read(text, name="labels.csv", **options):
        data = text.encode() if isinstance(text, str) else text
        (folder / name).write_bytes(data)
        return plain(read_table(folder / name, **options))

    return read


SAVED = {
    "clean": written,
    **{
        name: lambda rows, d=d: written(rows, delimiter=d)
        for name, d in zip("stb", ";\t|", strict=True)
    },
    "bom": lambda rows: "\ufeff" + written(rows, quoting=csv.QUOTE_ALL),
    "crlf": lambda rows: written(rows, lineterminator="\r\n"),
    "cr": lambda rows: written(rows, lineterminator="\r"),
    "no-final-newline": lambda rows: written(rows).rstrip("\n"),
    "blank-rows": lambda rows: "\n" + written(rows).replace("\n", "\n\n \n,\n"),
    "stray-spaces": lambda rows: written([[f" {c}\u00a0 " for c in row] for row in rows]).replace(
        "|", " | "
    ),
    "space-before-quote": lambda rows: written(rows, quoting=csv.QUOTE_ALL).replace(",", ", "),
    "trailing-delimiter": lambda rows: written(rows).replace("\n", ",\n"),
    "trailing-delimiter-in-rows": lambda rows: written(rows[:1] + [[*r, ""] for r in rows[1:]]),
    "title": lambda rows: 'My "tags", May 2024\ntags\n\n' + written(rows),
    "excel-hint": lambda rows: "sep=;\n" + written(rows, delimiter=";"),
    "decomposed-tags": lambda rows: written(rows).replace("café", "cafe\u0301"),
    "upper-case-header": lambda rows: written([[name.upper() for name in rows[0]], *rows[1:]]),
    "empty-first-column": lambda rows: written([["", *row] for row in rows]),
    "wrapped-header": lambda rows: written(rows).replace(",hot dog,café\n", ',"hot\ndog",café\n'),
    "long-note": lambda rows: written([[*row, "x," * 100_000] for row in rows]),
    "notes": lambda rows: written([[*row, 'two\nlines, "quoted"'] for row in rows]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("save", SAVED)
def test_tables_as_they_get_saved(read, layout, save):
    rows, options = LAYOUTS[layout]
    assert read(SAVED[save](rows), **options) == CLEAN


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_source(read, layout):
    rows, options = LAYOUTS[layout]
    assert read(SAVED["blank-rows"](rows), **options) == CLEAN
    assert read(gzip.compress(written(rows).encode()), "labels.csv.gz", **options) == CLEAN
    assert read(written([row[::-1] for row in rows]), id="image", **options) == CLEAN
    frame = pd.DataFrame(rows[1:], columns=rows[0])
    assert read(frame.to_parquet(), "labels.parquet", **options) == CLEAN
    assert read(workbook([["Notes"]], [["My tags"], [], *rows]), "labels.xlsx", **options) == CLEAN
    for encoding in ["cp1252", "utf-16", "utf-16-le"]:
        text = written(rows, delimiter="\t", lineterminator="\r\n")
        assert read(text.encode(encoding), encoding=encoding, **options) == CLEAN
    before = frame.copy()
    for source in [
        frame,
        frame.set_index("image"),
        frame.convert_dtypes(),
        frame.astype("category"),
    ]:
        assert plain(read_table(source, **options)) == CLEAN
    pd.testing.assert_frame_equal(frame, before)


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["1", "01", "1.0", "nan", "x,y"]),
            st.lists(st.sampled_from(["NA", "None", "N/A", "it's", 'a "b"', "猫", "c\\d"])),
        ),
        min_size=1,
    ).filter(lambda rows: any(tags for _, tags in rows)),
    st.sampled_from(["|".join, repr, json.dumps, lambda tags: str(np.array(tags))]),
)
def test_tags_agree_with_scikit_learn(read, rows, write):
    merged = {}
    for id, tags in rows:
        merged.setdefault(id, []).extend(tags)
    binarizer = MultiLabelBinarizer()
    targets = binarizer.fit_transform(merged.values()).tolist()
    expected = (list(merged), binarizer.classes_.tolist(), targets)
    assert read(written([["id", "tags"], *((i, write(t)) for i, t in rows)]), **TAGS) == expected
    assert plain(read_table(pd.DataFrame(rows, columns=["id", "tags"]), tags="tags")) == expected


PUBLISHED = {
    "Planet": (
        "image_name,tags\na_1,haze primary\na_2,primary  water\n",
        {"tags": "tags", "separator": " "},
        (["a_1", "a_2"], ["haze", "primary", "water"], [[1, 1, 0], [0, 1, 1]]),
    ),
    "NIH": (
        "Image,Finding Labels,Follow-up #,Patient,\n1.png,Mass|Edema,0,1\n2.png,No Finding,1,1\n",
        {"tags": "Finding Labels", "separator": "|", "absent": ["No Finding"]},
        (["1.png", "2.png"], ["Edema", "Mass"], [[1, 1], [0, 0]]),
    ),
    "Protein Atlas": (
        "Id,Target\na,16 0\nb,0\nc,2\n",
        {"tags": "Target", "separator": " "},
        (["a", "b", "c"], ["0", "2", "16"], [[1, 0, 1], [1, 0, 0], [0, 1, 0]]),
    ),
    "Roboflow": (
        "filename, Red Leaf, Spot\na.jpg, 1, 0\n",
        {"columns": ["Red Leaf", " Spot"]},
        (["a.jpg"], ["Red Leaf", "Spot"], [[1, 0]]),
    ),
    "UC Merced": (
        "IMAGE\\LABEL\tbare-soil\tcars\nbeach00\t1\t0\n",
        {"columns": ["bare-soil", "cars"]},
        (["beach00"], ["bare-soil", "cars"], [[1, 0]]),
    ),
    "CelebA": (
        "2\r\nBald Young \r\n000001.jpg -1  1\r\n000002.jpg  1 -1\r\n",
        {"columns": ["Bald", "Young"], "absent": [-1]},
        (["000001.jpg", "000002.jpg"], ["Bald", "Young"], [[0, 1], [1, 0]]),
    ),
    "CheXpert": (
        "Path,Age,Edema,Fracture\na.jpg,1,1.0,\nb.jpg,0,-1.0,0.0\n",
        {"columns": ["Edema", "Fracture"], "absent": [""], "unknown": [-1]},
        (["a.jpg", "b.jpg"], ["Edema", "Fracture"], [[1, 0], [-1, 0]]),
    ),
    "Open Images": (
        "ImageID,Source,LabelName,Confidence\n0e1,v,/m/b,1\n0e1,v,/m/a,0\n00f,v,/m/a,1.0\n",
        {"tags": "LabelName", "value": "Confidence"},
        (["0e1", "00f"], ["/m/a", "/m/b"], [[0, 1], [1, -1]]),
    ),
    "pandas": (
        f",id,tags\n0,{'9' * 39},\"['A', ' B']\"\n1,b,['N/A']\n2,c,[]\n3,d,['A' 'B']\n",
        {"id": "id", "tags": "tags"},
        (["9" * 39, *"bcd"], ["A", "B", "N/A"], [[1, 1, 0], [0, 0, 1], [0, 0, 0], [1, 1, 0]]),
    ),
    "Label Studio": (
        'choice,image\nCat,a.jpg\n"{""choices"": [""Cat"", ""Dog""]}",b.jpg\n',
        {"id": "image", "tags": "choice"},
        (["a.jpg", "b.jpg"], ["Cat", "Dog"], [[1, 0], [1, 1]]),
    ),
    "Google's labels for NIH": (
        "Image,Fracture,Mass\na.png,YES,NO\nb.png,no,Yes\n",
        {"columns": ["Fracture", "Mass"], "present": ["YES"], "absent": ["NO"]},
        (["a.png", "b.png"], ["Fracture", "Mass"], [[1, 0], [0, 1]]),
    ),
    "Ticks": (
        "image,cat,dog\na,x,\nb,,X\n",
        {**COLUMNS, "present": "x", "absent": ""},
        (["a", "b"], ["cat", "dog"], [[1, 0], [0, 1]]),
    ),
    "ODIR": (
        "id,tags\na,cat，dog\nb,dog\n",
        {"tags": "tags", "separator": "，"},
        (["a", "b"], ["cat", "dog"], [[1, 1], [0, 1]]),
    ),
    "VOC": (
        "image,cat,dog,cow\na,1,0,-1\n",
        {"columns": ["cat", "dog", "cow"], "absent": -1, "unknown": 0, "ignore_index": 255},
        (["a"], ["cat", "dog", "cow"], [[1, 255, 0]]),
    ),
}


@pytest.mark.parametrize("source", PUBLISHED)
def test_the_layouts_of_public_data(read, source):
    text, options, expected = PUBLISHED[source]
    assert read(text, **options) == expected


@pytest.mark.parametrize(
    ("cell", "tags"),
    [
        ("('a', 'b')", ["a", "b"]),
        ("('a',)", ["a"]),
        ("{'a', 'b'}", ["a", "b"]),
        ("[a, b c]", ["a", "b c"]),
        ("{a,b}", ["a", "b"]),
        ("[ 0 16]", ["0", "16"]),
        ("[1. 2.]", ["1", "2"]),
        ("(1, 2)", ["1", "2"]),
        ("[np.str_('a'), np.int64(3)]", ["3", "a"]),
        ("['a'\n 'b']", ["a", "b"]),
        ("['a|b', 'c, d']", ["a|b", "c, d"]),
        ("{'choices': ['a', 'b']}", ["a", "b"]),
        ("(other)", ["(other)"]),
        ("[old] cat|dog", ["[old] cat", "dog"]),
        ("|a||a|", ["a"]),
        (np.array(["a", "b"]), ["a", "b"]),
        ({"a", "b"}, ["a", "b"]),
        (["a", None], ["a"]),
        (torch.tensor([10, 9]), ["9", "10"]),
        (7.0, ["7"]),
    ],
)
def test_cells(cell, tags):
    frame = pd.DataFrame({"id": range(5), "tags": pd.Series([cell, None, np.nan, pd.NA, "set()"])})
    assert plain(read_table(frame, **TAGS))[1:] == (tags, [[1] * len(tags)] + [[0] * len(tags)] * 4)


@pytest.mark.parametrize(
    "cell",
    [
        "['a', 'b",
        "[1, 2",
        "['a' ... 'z']",
        "[['a'], ['b']]",
        '{"labels": ["a"]}',
        '[{"choices": ["a"]}]',
        "array(['a'], dtype=object)",
        "['a'] ['b']",
        [["a"]],
        {"a": 1},
    ],
)
def test_a_cell_that_is_no_list_of_names_never_becomes_a_class(cell):
    with pytest.raises(ValueError, match=r"row 1 \(id 'y'\), column 'tags': .*a whole list"):
        read_table(pd.DataFrame({"id": ["x", "y"], "tags": ["a", cell]}), **TAGS)


def test_class_names_fix_the_order_of_a_second_file(read):
    names = ["dog", "emu", "cat"]
    assert read("id,tags\na,cat\n", **TAGS, class_names=names)[1:] == (names, [[0, 0, 1]])
    assert read("id,tags\na,\n", **TAGS, class_names=names)[2] == [[0, 0, 0]]
    assert read("id,tag,seen\na,cat,0\n", **PAIRS, class_names=names)[2] == [[-1, -1, 0]]
    table = read("id,cat,dog,emu\na,1,0,0\n", columns=sorted(names), class_names=names)
    assert table[1:] == (names, [[0, 0, 1]])


def test_a_tag_can_leave_the_rest_unknown(read):
    text = "id,tags\na,cat|?\nb,\nc,dog|\na,emu\n"
    assert read(text, **TAGS, unknown=["?", ""])[2] == [[1, -1, 1], [-1, -1, -1], [0, 1, 0]]


def test_values_of_any_type(read):
    frame = pd.DataFrame({"id": [7.0, 8.0], "cat": [True, False], "dog": [np.nan, 1.0]})
    expected = (["7", "8"], ["cat", "dog"], [[1, -1], [0, 1]])
    for source in [frame, frame.convert_dtypes(), frame.astype(object)]:
        assert plain(read_table(source, **COLUMNS, unknown=[None])) == expected
    assert read("id;cat;dog\n7;TRUE;n/a\n8;False;1,0\n", **COLUMNS, unknown="N/A") == expected


def test_repeated_rows_fill_in_what_is_unknown(read):
    text = "id,cat,dog\na,1,?\nb,0,0\na,?,0\na,1,?\n"
    assert read(text, **COLUMNS, unknown=["?"])[2] == [[1, 0], [0, 0]]
    text = "id,tag,seen\na,cat,1\nb,,\na,cat,?\na,cat,1\nb,dog,?\n"
    assert read(text, **PAIRS, unknown=["?"])[2] == [[1, -1], [-1, -1]]


@pytest.mark.parametrize(
    ("cells", "separator", "message", "names"),
    [
        (["Cat", "cat"], "|", r"\['Cat', 'cat'\], which differ only in case", None),
        (["hot dog", "hot_dog"], "|", "differ only", None),
        (["cat", 'cat"'], "|", "differ only", None),
        (["7", "7.0"], "|", "differ only", None),
        (["cat|dog"], None, r"separator='\|'", None),
        (["cat;dog", "cat|dog"], "|", "separator=';'", ["cat;dog", "cat", "dog"]),
        (["cat,dog", "emu"], None, "separator=','", None),
        (["cat，dog"], None, "separator='，'", None),
        (["cat，dog", "emu,yak"], ",", "separator='，'", ["cat，dog", "emu", "yak"]),
        (["cat dog"], None, "row 2.*separator=' '.*no tag holds", None),
        (["[cat dog]"], None, "separator=' '", ["cat dog"]),
        (["[1, 0, 1]", "[0, 0, 1]"], None, "rows of targets", ["0", "1"]),
        (["[1. 0.]", "[0. 1.]"], None, "rows of targets", ["0", "1"]),
        (["[True, False]"], None, "rows of targets", ["True", "False"]),
        (["1 0 -1", "0.5 0 1"], " ", "rows of targets", ["1", "0", "-1", "0.5"]),
        (["cat", "#N/A"], "|", "row 3.*spreadsheet's error", None),
        (["cat|#¡VALOR!"], "|", "spreadsheet's error", ["cat", "#¡VALOR!"]),
        (["[cat]", "[cat]|[dog]"], "|", r"brackets.*'\[cat\]'", ["[cat]", "[dog]"]),
        (["[1, 2"], "|", "a whole list", None),
    ],
)
def test_doubtful_tags_are_refused_unless_named(read, cells, separator, message, names):
    text = written([["id", "tags"], *enumerate(cells)])
    with pytest.raises(ValueError, match=f"{message}.*class_names"):
        read(text, tags="tags", separator=separator)
    _, found, targets = read(text, tags="tags", separator=separator, class_names=names or cells)
    assert found == (names or cells)
    assert np.any(targets, axis=0).all()
    assert np.any(targets, axis=1).all()


@pytest.mark.parametrize(
    ("names", "separator"),
    [
        (["dog", "hot dog", "traffic light"], "|"),
        (["shirt", "red shirt", "blue shirt", "red", "blue"], "|"),
        (["cat", "dog", "cat/dog", "hot_dog", "hot"], None),
        ([f"{a} of {b}" for a in ["ace", "king", "ten"] for b in ["clubs", "hearts"]], ";"),
        (["goldfish", "tench, Tinca tinca"], "|"),
        (["#NYC", "-1", "1", "A+", "A-", "C", "C#", "C++", "N/A"], "|"),
        (["0", "1"], " "),
    ],
)
def test_odd_names_that_are_no_misreading(read, names, separator):
    text = written([["id", "tags"], *enumerate(names)])
    assert sorted(read(text, tags="tags", separator=separator)[1]) == sorted(names)


def test_class_names_gather_the_spellings_of_a_tag(read):
    text = "id,tags\na,Hot_Dog\nb,hot dog|no finding\n"
    assert read(text, **TAGS, class_names=["hot dog"], absent="No Finding")[2] == [[1], [1]]
    with pytest.raises(ValueError, match=r"among class_names, got '1\.10'"):
        read("id,tags\na,1.10\n", **TAGS, class_names=["1.1"])


def test_lists_in_parquet(read):
    data = pd.DataFrame({"id": [7, 8, 9], "tags": [["b", "a|b"], [], None]}).to_parquet()
    expected = (["7", "8", "9"], ["a|b", "b"], [[1, 1], [0, 0], [0, 0]])
    assert read(data, "labels.parquet", tags="tags") == expected
    frame = pd.read_parquet(io.BytesIO(data), dtype_backend="pyarrow")
    assert plain(read_table(frame, tags="tags")) == expected


ODD = st.lists(st.sampled_from([*"'=+-@ \t", "1", "x", "#N/A"]), max_size=4).map("".join)


@given(ODD.filter(lambda text: text and text == text.rstrip()), st.booleans())
def test_escaped_text_comes_back_exactly(read, text, as_columns):
    assert escape_cell(text)[0] not in "=+-@\t"
    name = " ".join(text.split())
    rows = [["id", name], [text, "1"]] if as_columns else [["id", "tags"], [text, name]]
    options = {"columns": [name]} if as_columns else {"tags": "tags", "class_names": [name]}
    saved = written([map(escape_cell, row) for row in rows])
    assert read(saved, **options) == ([text], [name], [[1]])


def test_only_an_apostrophe_that_protects_is_taken_off(read):
    text = "id,tags\n'=1+1,'-x|@y\n'tis,'s\n''+x,\n'#N/A,\n"
    assert read(text, **TAGS)[:2] == (["=1+1", "'tis", "'+x", "#N/A"], ["'s", "-x", "@y"])


def test_a_first_column_that_repeats_needs_to_be_named(read):
    text = "split,image,tags\n" + "".join(
        f"{'ab'[i % 2]},{i // 4 * 2 + i % 2}.jpg,t\n" for i in range(8)
    )
    with pytest.raises(ValueError, match=r"'split' with 2 values, where 'image' has 4; pass id="):
        read(text, **TAGS)
    assert len(read(text, **TAGS, id="image")[0]) == 4
    assert read(text, **TAGS, id="split")[0] == ["a", "b"]
    assert read("image,by,tags\na,x,t\na,y,u\nb,x,t\nb,y,t\n", **TAGS)[0] == ["a", "b"]


def test_other_columns_follow_the_ids():
    rows = {"id": [*"aba"], "Patient": ["007", "'=8", "007"], "by": [*"xyz"], "tags": [*"stu"]}
    table = read_table(pd.DataFrame(rows), id="id", tags="tags")
    assert table.column("patient") == ["007", "=8"]
    assert table.column("id") == ["a", "b"]
    with pytest.raises(ValueError, match="a column 'tags'"):
        table.column("tags")
    with pytest.raises(ValueError, match=r"column 'by': .* id 'a', got 'x' and 'z'"):
        table.column("by")


def test_a_pickle_is_whole():
    table = table_with(split=["train", "train", "val", "test"] * 10, site=np.arange(40) // 4)
    data = pickle.dumps(table)
    assert b"pandas" not in data
    copy = pickle.loads(data)
    assert plain(copy) == plain(table)
    assert copy.column("site") == [str(row // 4) for row in range(40)]
    assert copy.split()[2].tolist() == list(range(3, 40, 4))
    with pytest.raises(ValueError, match="call read_table again"):
        type(table)(*table).split()  # All that a pickle of release 0.3 holds.


def test_words_are_ids(read):
    ids = ["Total Recall", "Total", "sum", "# 1", "1.jpg", "2.jpg", "3.jpg", "last"]
    text = written([["id", "tags"], ["a", "film"], *([id, ""] for id in ids)])
    assert read(text, **TAGS)[0] == ["a", *ids]


def test_spellings_of_one_path_are_one_image(read):
    text = "id,tags\n./a.jpg,cat\nb/c.jpg,cat\na.jpg,dog\nb\\c.jpg,\nc.jpg,\n"
    assert read(text, **TAGS)[::2] == (["./a.jpg", "b/c.jpg", "c.jpg"], [[1, 1], [1, 0], [0, 0]])


def table_with(**columns):
    return read_table(pd.DataFrame({"id": range(40), "tags": [*"ab"] * 20, **columns}), **TAGS)


@pytest.mark.parametrize("column", ["split", "Subset"])
def test_a_stated_split_is_kept(column):
    parts = table_with(**{column: ["Train", "test", "train ", "validation"] * 10}).split()
    assert [set((part % 4).tolist()) for part in parts] == [{0, 2}, {3}, {1}]
    assert sum(map(len, parts)) == 40


def test_parts_that_are_not_stated_come_from_the_training_rows():
    table = table_with(split=["train"] * 32 + ["test"] * 8, site=np.arange(40) // 4)
    train, val, test = table.split([0.6, 0.2, 0.2], groups="site")
    assert (len(train), len(val), test.tolist()) == (24, 8, list(range(32, 40)))
    assert not set((train // 4).tolist()) & set((val // 4).tolist())
    assert [len(part) for part in table_with().split()] == [28, 6, 6]


@pytest.mark.parametrize(
    ("split", "groups", "message"),
    [
        (["train", ""], None, "got '' for id '1'"),
        ([0, 1], None, "got '0' for id '0'"),
        (["val", "test"], None, "to hold train"),
        (["train", "test"], np.arange(40) // 2, "got 0 in several"),
        (["train", "test"], "patient", "a column 'patient'"),
    ],
)
def test_a_split_that_cannot_be_kept_is_refused(split, groups, message):
    with pytest.raises(ValueError, match=message):
        table_with(split=split * 20).split(groups=groups)


@pytest.mark.parametrize("odd", ["", None, "trian"])
def test_a_split_under_any_name_allows_no_other_cell(odd):
    with pytest.raises(ValueError, match=r"column 'set' to hold train.* for id '39'"):
        table_with(set=["train"] * 30 + ["test"] * 9 + [odd]).split()


def test_which_column_is_the_split():
    with pytest.raises(ValueError, match="column 'set'"):
        table_with(set=[""] * 35 + ["test"] * 5).split()
    with pytest.raises(ValueError, match=r"one split, got \['old', 'new'\]"):
        table_with(old=["train", "test"] * 20, new=["test", "train"] * 20).split()
    table = table_with(old=["train", "test"] * 20, split=["test", "train"] * 20)
    assert table.split()[2].tolist() == list(range(0, 40, 2))
    assert len(table_with(vehicle=["train", "bus", "car", "car"] * 10).split()[0]) == 28


@pytest.mark.parametrize("groups", [None, np.arange(40) // 2])
def test_copies_of_a_file_are_in_one_part(tmp_path, groups):
    photos = [tmp_path / f"{row}.jpg" for row in range(40)]
    for row, photo in enumerate(photos):
        photo.write_text(str({33: 0, 34: 1, 35: 5, 39: 2}.get(row, row)))
    for seed in range(5):
        parts = table_with().split([0.4, 0.3, 0.3], groups=groups, photos=photos, seed=seed)
        contents = [{photos[row].read_text() for row in part} for part in parts]
        assert sum(map(len, contents)) == 36
        assert list(map(len, parts)) == [16, 12, 12]
        assert groups is None or sum(len(set(groups[part])) for part in parts) == 20
    with pytest.raises(ValueError, match=r"equal files.*the ids '0' and '33'"):
        table_with(split=["train"] * 30 + ["test"] * 10).split(photos=photos)


@pytest.mark.parametrize("wrap", [bytes, lambda data: {"bytes": data, "path": None}])
def test_a_column_of_images_disturbs_nothing(tmp_path, wrap):
    images = [wrap(b"\xff\xd8\xff" + bytes([row])) for row in range(4)]
    split = [b"train", b"test", b"val", b"train"]
    frame = pd.DataFrame({"image": images, "id": [*"abcd"], "split": split, "tags": [*"stst"]})
    frame.to_parquet(tmp_path / "plain.parquet")
    frame.set_index("id").to_parquet(tmp_path / "indexed.parquet")
    frame.set_index("id").rename_axis(None).to_parquet(tmp_path / "unnamed.parquet")
    for source in [frame, *tmp_path.iterdir()]:
        table = read_table(source, tags="tags")
        assert plain(table) == ([*"abcd"], ["s", "t"], [[1, 0], [0, 1]] * 2)
        assert [part.tolist() for part in table.split()] == [[0, 3], [2], [1]]


XLSX = {**TAGS, "name": "labels.xlsx"}
HEADER = ["id", "tags"]


def edited(data, old, new):
    """A workbook with what other programs write, and openpyxl does not."""
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(result, "w") as copy:
        for name in source.namelist():
            copy.writestr(name, re.sub(old, new, source.read(name)))
    return result.getvalue()


def merged(rows, *ranges):
    cells = "".join(f'<mergeCell ref="{cells}"/>' for cells in ranges)
    new = f"</sheetData><mergeCells>{cells}</mergeCells>"
    return edited(workbook(rows), b"</sheetData>", new.encode())


def test_a_merged_cell_holds_for_each_of_its_rows(read):
    rows = [["Title"], HEADER, ["a", "cat"], ["b"], ["c"], ["d", "dog"], [None, "cat"], ["e"]]
    ids, _, targets = read(merged(rows, "A1:B1", "B3:B5", "A6:A7"), **XLSX)
    assert (ids, targets) == ([*"abcde"], [[1, 0], [1, 0], [1, 0], [1, 1], [0, 0]])
    with pytest.raises(ValueError, match=r"row 8 .*merged with the one to its left"):
        read(merged(rows, "A6:A7", "A8:B8"), **XLSX)


def test_a_formula_counts_by_its_stored_result(read):
    data = workbook([[*HEADER, "link"], ["a", "cat", "=1"], ["b", "=B2"]])

    def with_result(kind, value):
        cell = f'<c r="B3" t="{kind}"><f>B2</f><v>{value}</v></c>'
        return edited(data, rb'<c r="B3".*?</c>', cell.encode())

    assert read(with_result("str", "cat"), **XLSX)[2] == [[1], [1]]
    assert read(with_result("str", ""), **XLSX)[2] == [[1], [0]]
    with pytest.raises(ValueError, match="no stored result"):
        read(with_result("n", 0), **XLSX)  # As from XlsxWriter.
    assert read(edited(with_result("n", 0), b'fullCalcOnLoad="1"', b""), **XLSX)[1] == ["0", "cat"]


def test_a_carriage_return_in_a_workbook_makes_no_class(read):
    rows = [HEADER, ["tile_x0041_y1", "cat_x000D_\n"], ["b", "cat"]]
    assert read(workbook(rows), **XLSX)[:2] == (["tile_x0041_y1", "b"], ["cat"])


def test_the_sheet_of_a_drop_down_list_is_passed_over(read):
    choices = [["Tags", "Meaning"], ["cat", "a pet"], ["dog", "another"]]
    assert read(workbook(choices, [HEADER, ["a", "cat"]]), **XLSX) == (["a"], ["cat"], [[1]])


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (",id,tags\n0,a,cat\n", TAGS, "row numbers; pass id="),
        ("id,tags\na,cat\n#N/A,cat\nb,cat\n", TAGS, "row 3.*'#N/A'"),
        ("id,tags\n1.23457E+19,cat\n", TAGS, "row 2.*rounded number"),
        ("id,tags\na,cat\n\ufeffTags, ID\nb,cat\n", TAGS, "row 3.*the header again"),
        ("id,tags\na,cat\nb\nc,dog\n", TAGS, "row 3: .*2 cells, got 1.*cut short"),
        ("id,cat,dog\na,1\n", {**COLUMNS, "absent": ""}, "row 2: .*cut short"),
        ('id,tags,note\na,cat,"5\nb,dog,\nc,emu,6"\n', TAGS, "row 2: .*takes in the next 2"),
        ('id,tags\n"a,cat\n"b,dog\n', TAGS, "row 2: .*close each quote"),
        ('id,tags\na,cat\nb,"dog\n', TAGS, "close each quote"),
        ('id,tags\na,"cat\ndog"\n', TAGS, r"row 2.*separator='\\n'"),
        ("id,cat,dog\na,YES,NO\n", COLUMNS, r"'YES'.*present=\[\.\.\.\]"),
        ("id,tags\n".encode("utf-16-le"), TAGS, "line 1: .*encoding="),
        (workbook([HEADER, ["a", "#N/A"]]), XLSX, "row 2.*'#N/A'"),
        (workbook([HEADER, ["a", "cat", "dog"]]), XLSX, "row 2.*give each column a name"),
        (workbook([HEADER, ["a", "cat"]], [HEADER, ["b", "cat"]]), XLSX, "got several"),
        (workbook([HEADER, [1234567890123456789, "cat"]]), XLSX, "row 2.*rounded number"),
        (workbook([HEADER, ["a", "cat"], ["b", "=B2"]]), XLSX, "row 3.*no stored result"),
        (workbook([HEADER, ["a", "cat"]])[:-200], XLSX, "an intact workbook"),
        ("id,tags\na,cat\n", XLSX, "an intact workbook"),
        ("id,tags\na,cat\n", {**TAGS, "name": "labels.parquet"}, "an intact Parquet file"),
        (workbook([]), XLSX, "a column 'tags'"),
        ("T\n\nid,cat,dog\n\na,0,0\nb,1,2\n", COLUMNS, r"row 6 \(id 'b'\), column 'dog'.*got '2'"),
        ("id,cat,dog\na,-1.0,0\n", COLUMNS, r"absent=\[-1\] or unknown=\[-1\]"),
        ("id,cat,dog\na,1,\n", COLUMNS, r"an empty cell.*absent=\[''\]"),
        ("id,tag,seen\na,cat,0.7\n", PAIRS, "row 2.*column 'seen'.*'0.7'"),
        ("id,cat,dog\na,1,0\na,1,1\n", COLUMNS, "id 'a' to agree on 'dog'"),
        ("id,tag,seen\na,emu,1\nb,cat,1\na,emu,0\n", PAIRS, "id 'a' to agree on 'emu'"),
        ("id,tags\na,cat\nb,dgo\n", {**TAGS, "class_names": ["cat", "dog"]}, "row 3.*is 'dog'"),
        ("id,tags\na,cat\n,dog\n", TAGS, "row 3, column 'id': expected an id"),
        ("id,tags\na,cat\nid,tags\n", TAGS, "row 3.*the header again"),
        ("id,tags\na,cat,dog\n", TAGS, "row 2: .*with ',' in double quotes"),
        ("id,tags,\na,cat,dog\n", TAGS, "row 2: .*give each column a name"),
        ("id,tags\n" + "a,cat\n" * 60 + "b,cat,dog,emu\n", TAGS, "row 62: .*double quotes"),
        ("id,tags\n" + "a,cat\n" * 61 + "b,cat,dog,emu\n", TAGS, "row 63: .*double quotes"),
        ('id,tags\na,cat\nb,"dog\nc,emu\n', TAGS, "row 3: .*close each quote"),
        ('id,tags\na,"cat\nb,dog"\n', TAGS, "row 2: .*on one line"),
        ("My title\nid;Tag\na;cat\n", TAGS, "a column 'tags', got 'id, Tag'.*nearest is 'Tag'"),
        ("\n" * 50 + "id,tags\na,cat\n", TAGS, "first 50 lines"),
        ("id,tags,tags\na,cat,dog\n", TAGS, "one column 'tags', got 2"),
        ("id,tags\na,1\n", {"tags": "tags", "value": "Tags"}, "named twice"),
        ("tags,id\ncat,a\n", TAGS, "name the ids with id="),
        ("", TAGS, "empty file"),
        ("id,tags\n", TAGS, "rows under the header"),
        ("id,tags\na,\n", TAGS, "pass class_names"),
        ("id,tags\na,café\n".encode("cp1252"), TAGS, "line 2: .*byte 0xe9.*encoding="),
        (b"id,tags\n" + b"a,cat\n" * 60 + b"b,caf\xe9\n", TAGS, "byte 0xe9.*encoding="),
        ("id,tags\n".encode("utf-16"), TAGS, "line 1: .*encoding="),
        ("x" * 1_000_001, TAGS, "at most 1,000,000 bytes"),
        ("id,tags\n", {**TAGS, "name": "plain.gz"}, "intact gzip"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_errors_name_the_place_and_the_cause(read, text, options, message):
    with pytest.raises(ValueError, match=rf"(labels\.\w+|plain\.gz).*{message}"):
        read(text, **options)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, "got neither"),
        ({**TAGS, **COLUMNS}, ValueError, "got both"),
        ({**COLUMNS, "separator": ";"}, ValueError, "only with tags"),
        ({"tags": ["cat", "dog"]}, TypeError, "pass columns"),
        ({"tags": "tags", "separator": ""}, ValueError, "separator to be text"),
        ({"columns": "cat"}, TypeError, "columns name the classes.*got str"),
        ({"columns": ["cat", " cat"]}, ValueError, "more than once"),
        ({**COLUMNS, "class_names": ["cat"]}, ValueError, r"\['dog'\] in only one"),
        ({**COLUMNS, "absent": [-1], "unknown": ["-1.0"]}, ValueError, "in both"),
        ({**TAGS, "present": "x"}, ValueError, "present only with"),
        ({**TAGS, "ignore_index": 0}, ValueError, "outside"),
    ],
)
def test_options_are_checked_before_the_file_is_opened(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        read_table(tmp_path / "absent.csv", **options)


def test_too_many_targets_are_refused(read, monkeypatch):
    monkeypatch.setattr("mlcls.labels.table.MAX_TARGETS", 10)
    with pytest.raises(ValueError, match="at most 10 targets, got 9 ids by 9 classes"):
        read("id,tags\n" + "".join(f"{i},t{i}\n" for i in range(9)), **TAGS)


def test_without_pandas(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match=r"mlcls\[tables\]"):
        read_table("labels.csv", **TAGS)
