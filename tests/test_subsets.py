"""The studies' subsets, built from tiny folders in the layouts of the official downloads."""

import json

import pytest
from PIL import Image
from torchvision.datasets import VOCDetection

from benchmarks import subsets
from mlcls.labels import read_table

BOX = "<bndbox><xmin>1</xmin><ymin>101</ymin><xmax>640</xmax><ymax>300</ymax></bndbox>"
ANNOTATION = f"""<annotation>
<object><name>person</name><difficult>0</difficult>
<part><name>hand</name>{BOX.replace("101", "9")}</part>{BOX}</object>
<object><name>person</name><difficult>1</difficult>{BOX}</object>
<object><name>cat</name><difficult>1</difficult>{BOX}</object>
</annotation>"""


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content) if isinstance(content, str) else content.save(path)


def test_voc(tmp_path, monkeypatch):
    monkeypatch.setattr(subsets, "VOC_SIZES", {"train": 3, "val": 1, "test": 2})
    source = tmp_path / "VOCdevkit" / "VOC2007"
    official = {"train": ["01", "02", "03", "04", "05"], "val": ["06", "07", "08"]}
    for name, ids in official.items():
        save(source / f"ImageSets/Main/{name}.txt", "\n".join(ids))
        for id in ids:
            save(source / f"JPEGImages/{id}.jpg", Image.new("RGB", (640, 400)))
            save(source / f"Annotations/{id}.xml", ANNOTATION if name == "val" else "<annotation/>")
    subsets.main(["--out", str(tmp_path / "out"), "--voc", str(source.parent)])

    lists = tmp_path / "out/VOCdevkit/VOC2007/ImageSets/Main"
    train, val, test = ((lists / f"{name}.txt").read_text().split() for name in subsets.VOC_SIZES)
    assert (len(train), len(set(train + val)), len(test)) == (3, 4, 2)
    assert set(train + val) < set(official["train"])
    assert set(test) < set(official["val"])
    signs = [
        (lists / f"{name}.txt").read_text().split()[1]
        for name in ["person_test", "cat_test", "cat_val"]
    ]
    assert signs == ["1", "0", "-1"]
    photo, target = VOCDetection(tmp_path / "out", year="2007", image_set="test")[0]
    assert photo.size == (320, 200)
    objects = target["annotation"]["object"]
    assert [item["difficult"] for item in objects] == ["0", "1", "1"]
    assert objects[0]["bndbox"] == {"xmin": "1", "ymin": "50", "xmax": "320", "ymax": "150"}

    with pytest.raises(SystemExit):
        subsets.main(["--out", str(tmp_path), "--voc", str(source.parent)])
    assert Image.open(source / "JPEGImages/01.jpg").size == (640, 400)


def test_coco(tmp_path, monkeypatch):
    monkeypatch.setattr(subsets, "COCO_SIZES", {"train": 4, "val": 1, "test": 1})
    ids = range(8, 0, -1)
    pairs = [(id, 7) for id in ids if id != 2] + [(3, 90), (3, 90)]
    coco = {
        "categories": [{"id": 90, "name": "hot dog"}, {"id": 7, "name": "train"}],
        "images": [{"id": id, "file_name": f"COCO_{id}.jpg"} for id in ids],
        "annotations": [{"image_id": id, "category_id": category} for id, category in pairs],
    }
    save(tmp_path / "annotations/instances_train2014.json", json.dumps(coco))
    for id in ids:
        save(tmp_path / f"train2014/COCO_{id}.jpg", Image.new("RGB", (40, 30)))
    subsets.main(["--out", str(tmp_path), "--coco", str(tmp_path)])

    table = read_table(tmp_path / "coco4k/tags.csv", tags="tags", separator="|")
    assert table.ids == [f"00000{id}.jpg" for id in (1, 3, 4, 5, 6, 7)]
    assert table.targets.T.tolist() == [[0, 1, 0, 0, 0, 0], [1] * 6]
    splits = read_table(tmp_path / "coco4k/tags.csv", tags="split")
    assert splits.targets.sum(0).tolist() == [1, 4, 1]
    assert {Image.open(tmp_path / "coco4k/photos" / id).size for id in table.ids} == {(256, 256)}

    monkeypatch.setattr(subsets, "COCO_SIZES", {"train": 8})
    with pytest.raises(ValueError, match="at least 8 labelled photos, got 7"):
        subsets.main(["--out", str(tmp_path / "again"), "--coco", str(tmp_path)])
