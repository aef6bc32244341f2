"""The studies of attention consistency and CADM run, and resume, on a few generated photos."""

import pytest
import torch
from PIL import Image

from benchmarks.accuracy import whole_network
from benchmarks.accuracy.__main__ import main

ROWS = {
    "consistency": ["flip, augmentation | 2 |", "flip, maps, λ = 1 |", "flip, maps, λ = 0.1 |"],
    "consistency-adamw": ["flip, augmentation | 2 |", "flip, maps, λ = 1 |"],
    "consistency-levels": ["one view", "flip, features", "flip, labels"],
    "consistency-scale": ["flip and scale, augmentation", "flip and scale, maps"],
    "cadm": ["`cadm` |", "weight 0.03", "balanced=False"],
}


@pytest.mark.slow
def test_the_studies_print_every_row_and_train_nothing_twice(tmp_path, monkeypatch):
    rows = [f"{n}.png,{('train', 'val', 'test')[n % 3]},{n % 2},{1 - n % 2}" for n in range(12)]
    (folder := tmp_path / "pa100k" / "photos").mkdir(parents=True)
    (folder.parent / "attributes.csv").write_text("\n".join(["image,split,hat,bag", *rows]))
    for number in range(12):
        noise = torch.randint(256, (16, 16, 3), dtype=torch.uint8).numpy()
        Image.fromarray(noise).save(folder / f"{number}.png")
    tiny = "--backbone test_resnet --no-pretrained --size 64x32 --epochs 1 --batch-size 4"
    words = f"--seeds 2 --weights 1 0.1 --workers 0 {tiny}".split()
    words += ["--data", str(tmp_path), "--out", str(tmp_path / "runs")]
    main([*words, "--only", *ROWS])
    for study, expected in ROWS.items():
        table = (tmp_path / "runs" / f"{study}.md").read_text(encoding="utf-8")
        assert all(row in table for row in expected), table
    assert Image.open(tmp_path / "runs" / "consistency-gains.png").width > 100

    monkeypatch.setattr(whole_network, "fit", lambda *_: pytest.fail("trained again"))
    main([*words, "--only", "consistency-scale"])
