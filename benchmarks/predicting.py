"""Reading, `predict` and ONNX beside their baselines: `python -m benchmarks.predicting`."""

import argparse
import os
import shutil
import statistics
import time
from collections.abc import Iterator
from functools import cache, partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import onnxruntime
import timm
import torch
from PIL import Image
from timm.data import create_dataset, create_loader, create_transform, resolve_data_config
from torch import Tensor
from torchvision.transforms import Compose
from transformers import SiglipVisionConfig, SiglipVisionModel

import mlcls
from benchmarks.measure import DEVICES, Work, describe, peak_megabytes, table_head, table_row

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
Rows = Iterator[list[str]]


class Setting(NamedTuple):
    small: list[Path]
    camera: list[Path]
    scratch: Path
    device: torch.device
    rounds: int

    def compare(self, work: str, ours: Work, photos: int, baselines: dict[str, Work]) -> Rows:
        """A row for each baseline. The sides take turns, so a busy machine slows them alike."""
        works = [ours, *baselines.values()]
        times = np.array([[self.seconds(w) for w in works] for _ in range(self.rounds)])
        for column, name in enumerate(baselines, 1):
            wall, cpu = np.median(times[:, column] / times[:, 0], axis=0)
            mine, theirs = 1000 * np.median(times[:, [0, column], 0], axis=0) / photos
            yield [work, name, f"{wall:.2f}×", f"{cpu:.2f}×", f"{mine:.0f} / {theirs:.0f}"]

    def seconds(self, work: Work) -> np.ndarray:
        """By the clock, and of CPU time, a `DataLoader`'s workers included."""
        start = time.perf_counter(), sum(os.times()[:4])
        with torch.no_grad():
            work()
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return np.subtract((time.perf_counter(), sum(os.times()[:4])), start)

    def resnet(self) -> mlcls.Classifier:
        model = mlcls.create_model("resnet18", num_classes=80, img_size=224).to(self.device).eval()
        model.predict(self.small[:8], progress=False)
        return model


def generated_photos(folder: Path, size: tuple[int, int], count: int) -> list[Path]:
    """Noise with detail at every scale, which at 12 megapixels fills as many bytes as a photo."""
    rng, paths = np.random.default_rng(0), [folder / f"{size[0]}-{n}.jpg" for n in range(count)]
    for path in paths:
        picture = Image.new("RGB", (1, 1), "grey")
        for step, share in [(64, 0.8), (16, 0.3), (4, 0.15), (1, 0.06)]:
            noise = rng.integers(256, size=(size[1] // step, size[0] // step, 3), dtype=np.uint8)
            picture = picture.resize(noise.shape[1::-1], Image.Resampling.BICUBIC)
            picture = Image.blend(picture, Image.fromarray(noise), share)
        picture.save(path, quality=92)
    return paths


def reading(setting: Setting) -> Rows:
    model, photos = setting.resnet(), setting.camera[:8]
    ours = model.transform()
    theirs = create_transform(**resolve_data_config(model=timm.create_model("resnet18")))
    full = Compose(ours.transforms)
    levels = 255 * torch.tensor(model.backbone.std)[:, None, None]
    error = statistics.mean(((ours(p) - full(p)) * levels).abs().mean().item() for p in photos)
    yield from setting.compare(
        f"`transform()` on camera photos, {error:.2f} of 255 levels from the full decoding",
        lambda: [ours(path) for path in photos],
        len(photos),
        {"timm's transform": lambda: [theirs(Image.open(path).convert("RGB")) for path in photos]},
    )


def camera(setting: Setting) -> Rows:
    model, peer = setting.resnet(), timm.create_model("resnet18").to(setting.device).eval()
    (folder := setting.scratch / "folder").mkdir(exist_ok=True)
    sources = islice(cycle(setting.camera), 32 * CORES)  # A batch for each of timm's workers.
    photos = [shutil.copy(source, folder / f"{n}.jpg") for n, source in enumerate(sources)]

    def timm_loop(batch_size: int, layout: torch.memory_format) -> list[Tensor]:
        loader = create_loader(
            create_dataset("", str(folder)),
            batch_size=batch_size,
            num_workers=CORES,
            persistent_workers=False,
            use_prefetcher=setting.device.type == "cuda",
            **resolve_data_config(model=peer),
        )
        return [peer(images.contiguous(memory_format=layout)).cpu() for images, _ in loader]

    yield from setting.compare(
        "`predict` on camera photos",
        lambda: model.predict(photos, progress=False),
        len(photos),
        {
            "a timm `DataLoader` loop, batches of 32": lambda: timm_loop(
                32, torch.contiguous_format
            ),
            "the same, batches of 8, channels-last": lambda: timm_loop(8, torch.channels_last),
        },
    )


def batches_of(model: mlcls.Classifier, photos: list[Path]) -> list[Tensor]:
    """The batches that `predict` gives the backbone, in their size and layout."""
    batches = []
    with model.backbone.register_forward_pre_hook(lambda _, inputs: batches.append(inputs[0])):
        model.predict(photos, progress=False)
    return batches


def small(setting: Setting) -> Rows:
    model, photos = setting.resnet(), setting.small[:96]
    batches, classify = batches_of(model, photos), model.logits_only()
    yield from setting.compare(
        "`predict` on small photos",
        lambda: model.predict(photos, progress=False),
        len(photos),
        {"the bare forward pass": lambda: [classify(batch) for batch in batches]},
    )


@cache
def siglip(device: torch.device) -> mlcls.Backbone:
    """The base model at 224 px. Random weights are as fast as real ones, and need no download."""
    tower = SiglipVisionModel(SiglipVisionConfig())
    return mlcls.Backbone(tower, text_space=True).to(device).eval()


def tagger(names: int, device: torch.device) -> mlcls.Classifier:
    backbone = siglip(device)
    head = mlcls.create_head("text_match", backbone.channels, names)
    return mlcls.Classifier(backbone, head).to(device).eval()


def text_match(setting: Setting) -> Rows:
    photos, tower = setting.small[:8], siglip(setting.device).model
    batches = batches_of(tagger(1, setting.device), photos)
    for names in (80, 10_000):
        model = tagger(names, setting.device)
        yield from setting.compare(
            f"`predict` with `text_match`, {names:,} names",
            lambda model=model: model.predict(photos, progress=False),
            len(photos),
            {"SigLIP's bare image tower": lambda: [*map(tower, batches)]},
        )


def onnx(setting: Setting) -> Rows:
    if setting.device.type != "cpu":
        return
    model, options = setting.resnet(), onnxruntime.SessionOptions()
    model.export_onnx(path := setting.scratch / "model.onnx")
    options.intra_op_num_threads = torch.get_num_threads()
    # Idle threads would go on spinning during torch's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    preprocessing, classify = model.backbone.preprocessing, model.logits_only()
    pixels = torch.stack([preprocessing.frame(photo).pixels for photo in setting.small[:16]])
    session.run(None, {"pixels": pixels[:8].numpy()})

    def eager(batch: Tensor) -> Tensor:
        images = preprocessing.normalize(batch).contiguous(memory_format=torch.channels_last)
        return classify(images).sigmoid()

    for size in (1, 8):
        batches = pixels.split(size)
        yield from setting.compare(
            f"onnxruntime, batches of {size}",
            lambda batches=batches: [session.run(None, {"pixels": b.numpy()}) for b in batches],
            len(pixels),
            {"eager torch, channels-last": lambda batches=batches: [*map(eager, batches)]},
        )


def memory(setting: Setting) -> Rows:
    resnet, device = setting.resnet(), setting.device
    for name, model, count in [
        ("ResNet-18", resnet, 16),
        ("ResNet-18", resnet, 64),
        ("`text_match`, 80 names", tagger(80, device), 8),
        ("`text_match`, 10,000 names", tagger(10_000, device), 8),
        ("`text_match`, 10,000 names", tagger(10_000, device), 24),
    ]:
        work = partial(model.predict, setting.small[:count], progress=False)
        yield [name, str(count), f"{peak_megabytes(work, device):.0f}"]


SPEEDS = {part.__name__: part for part in (reading, camera, small, text_match, onnx)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="small JPEGs; else they are generated")
    parser.add_argument("--camera", type=Path, help="large JPEGs; else 12 MP ones are generated")
    parser.add_argument("--only", nargs="+", choices=[*SPEEDS, "memory"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with TemporaryDirectory() as name:
        scratch = Path(name)
        small_photos, camera_photos = (
            sorted(folder.glob("*.[jJ][pP]*[gG]")) if folder else generated_photos(scratch, *made)
            for folder, made in [(args.folder, ((320, 240), 96)), (args.camera, ((4032, 3024), 3))]
        )
        megabytes = statistics.mean(path.stat().st_size for path in camera_photos) / 1e6
        for device in DEVICES:
            setting = Setting(small_photos, camera_photos, scratch, device, args.rounds)
            print(f"\n{describe(device)}; camera photos of {megabytes:.1f} MB\n")
            parts = [part for key, part in SPEEDS.items() if key in (args.only or SPEEDS)]
            if parts:
                print(table_head("Work", "Baseline", "Speed-up", "By CPU time", "ms a photo"))
            for part in parts:
                for row in part(setting):
                    print(table_row(row), flush=True)
            if "memory" in (args.only or ["memory"]):
                print("\n" + table_head("Model", "Photos", "Peak MB"))
                print(*map(table_row, memory(setting)), sep="\n")


if __name__ == "__main__":
    main()
