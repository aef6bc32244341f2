"""`predict` beside the bare forward pass: `python -m benchmarks.predicting [FOLDER OF JPEGS]`."""

import argparse
import time
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from PIL import Image
from torchvision.transforms.functional import to_pil_image

import mlcls
from benchmarks.measure import DEVICES, describe, peak_megabytes, table_head, table_row

PHOTOS, TURNS, BATCH = 1000, 4, 32


def generated_photos(folder: Path) -> list[Path]:
    paths = [folder / f"{number}.jpg" for number in range(50)]
    for path in paths:
        to_pil_image(torch.rand(3, 60, 80)).resize((320, 240), Image.Resampling.BICUBIC).save(path)
    return paths


def measure(photos: list[Path], device: torch.device) -> list[str]:
    model = mlcls.create_model("resnet18", num_classes=80, img_size=224).to(device).eval()
    share = photos[: PHOTOS // TURNS]
    batches = torch.stack([*map(model.transform(), share)]).to(device).split(BATCH)
    model.predict(photos[:BATCH], progress=False)
    ours = bare = 0.0
    for turn in range(TURNS):  # They take turns, so that a busy machine slows both alike.
        start = time.perf_counter()
        model.predict(photos[turn::TURNS], progress=False)
        middle = time.perf_counter()
        with torch.no_grad():
            torch.cat([model(batch).logits for batch in batches]).cpu()
        ours, bare = ours + middle - start, bare + time.perf_counter() - middle
    memory = [
        peak_megabytes(lambda count=count: model.predict(photos[:count], progress=False), device)
        for count in (100, 400)
    ]
    return [f"{PHOTOS / ours:.0f}", f"{bare / ours:.0%}", " / ".join(f"{m:.0f}" for m in memory)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="without it, photos are generated")
    folder = parser.parse_args().folder
    with TemporaryDirectory() as scratch:
        found = sorted(folder.glob("*.jpg")) if folder else generated_photos(Path(scratch))
        for device in DEVICES:
            print(f"\n{describe(device)}; ResNet-18 at 224 px, {PHOTOS:,} photos\n")
            print(table_head("Photos a second", "Of the bare speed", "Peak MB, 100 / 400 photos"))
            print(table_row(measure(list(islice(cycle(found), PHOTOS)), device)))


if __name__ == "__main__":
    main()
