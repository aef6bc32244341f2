"""`predict` and ONNX beside their baselines: `python -m benchmarks.predicting`."""

import argparse
import os
import statistics
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from timm.data import create_dataset, create_loader
from torch import Tensor, nn

import mlcls
from benchmarks.measure import DEVICES, Work, describe, interleaved_seconds, table_head, table_row
from mlcls.backbone import settled_preprocessing

CPU, DEVICE = DEVICES[0], DEVICES[-1]
Rows = Iterator[list[str]]


class Setting(NamedTuple):
    web: list[Path]
    camera: list[Path]
    rounds: int

    def compare(self, title: str, ours: Work, count: int, baselines: dict[str, Work]) -> Rows:
        """A row for each baseline. The sides take turns, so a busy machine slows them alike."""
        with torch.no_grad():
            mine, *others = interleaved_seconds([ours, *baselines.values()], CPU, self.rounds)
        for name, theirs in zip(baselines, others, strict=True):
            rates = [f"{count / statistics.median(times):,.0f}" for times in (mine, theirs)]
            yield [title, name, *rates, f"{np.median(np.divide(theirs, mine)):.2f}×"]


def generated(folder: Path, size: tuple[int, int], count: int, quality: int) -> list[Path]:
    """Noise with detail at every scale, which fills as many bytes as a photo of that size."""
    (folder := folder / str(size[0])).mkdir()
    rng, paths = np.random.default_rng(0), [folder / f"{n}.jpg" for n in range(count)]
    for path in paths:
        picture = Image.new("RGB", (1, 1), "grey")
        for step, share in [(64, 0.8), (16, 0.3), (4, 0.15), (1, 0.06)]:
            noise = rng.integers(256, size=(size[1] // step, size[0] // step, 3), dtype=np.uint8)
            picture = picture.resize(noise.shape[1::-1], Image.Resampling.BICUBIC)
            picture = Image.blend(picture, Image.fromarray(noise), share)
        picture.save(path, quality=quality)
    return paths


def repeated(paths: list[Path], count: int) -> list[Path]:
    return list(islice(cycle(paths), count))


def timm_loop(model: mlcls.Classifier, paths: list[Path], workers: int, batch_size: int) -> Tensor:
    """The same preprocessing. On a GPU with the prefetcher, float16 and one read at the end."""
    stated, classify = settled_preprocessing(model.backbone), model.logits_only()
    device = next(model.parameters()).device
    dataset = create_dataset("", str(paths[0].parent))
    dataset.reader.samples = [(str(path), 0) for path in paths]
    loader = create_loader(
        dataset,
        stated.input_size,
        batch_size,
        mean=stated.mean,
        std=stated.std,
        num_workers=workers,
        persistent_workers=False,
        use_prefetcher=device != CPU,
        pin_memory=device != CPU,
        device=device,
        **stated.resizing,
    )
    with torch.autocast(device.type, torch.float16, enabled=device != CPU):
        return torch.cat([classify(images) for images, _ in loader]).cpu()


def loaders(setting: Setting) -> Rows:
    """Reading alone: the model looks at one pixel, on one thread, so that none spins idly."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    trunk = nn.Conv2d(3, 8, 1, stride=224)
    trunk.input_size, trunk.mean, trunk.std = (3, 224, 224), (0.5,) * 3, (0.5,) * 3
    model = mlcls.Classifier(trunk, mlcls.create_head("avg_pool", 8, 80)).eval()
    for title, paths, size in [
        ("640 × 480", repeated(setting.web, 1024), 32),
        ("12 megapixels", repeated(setting.camera, 32), 4),
    ]:
        yield from setting.compare(
            f"{title}, no model, two workers",
            partial(model.predict, paths, workers=2, progress=False),
            len(paths),
            {"timm's loader": partial(timm_loop, model, paths, 2, size)},
        )
    torch.set_num_threads(threads)


def tagger(names: int) -> mlcls.Classifier:
    """SigLIP base at 224 px. Random weights are as fast as real ones, and need no download."""
    from transformers import SiglipVisionConfig, SiglipVisionModel

    backbone = mlcls.Backbone(SiglipVisionModel(SiglipVisionConfig()), text_space=True)
    backbone.resizing["interpolation"] = "bilinear"  # as in SigLIP 2's checkpoints
    head = mlcls.create_head("text_match", backbone.channels, names, prior=0.02)
    return mlcls.Classifier(backbone, head).to(DEVICE).eval()


def card(setting: Setting) -> Rows:
    """From files to labels with the defaults, starting the workers included."""
    if DEVICE == CPU:
        return
    model, workers = tagger(80), max(1, len(os.sched_getaffinity(0)) - 1)
    for title, paths, size in [
        ("640 × 480", repeated(setting.web, 12_000), 64),
        ("12 megapixels", repeated(setting.camera, 1200), 8),
    ]:
        yield from setting.compare(
            f"{title}, SigLIP on {describe(DEVICE)}",
            partial(model.predict, paths, progress=False),
            len(paths),
            {f"timm's loop, {workers} workers": partial(timm_loop, model, paths, workers, size)},
        )


def resnet() -> mlcls.Classifier:
    return mlcls.create_model("resnet18", num_classes=80, img_size=224).eval()


def batches_of(model: mlcls.Classifier, paths: list[Path]) -> list[Tensor]:
    """The batches that `predict` gives the backbone, in their size and layout."""
    batches = []
    with model.backbone.register_forward_pre_hook(lambda _, inputs: batches.append(inputs[0])):
        model.predict(paths, progress=False)
    return batches


def cpu(setting: Setting) -> Rows:
    model, paths = resnet(), repeated(setting.web, 64)
    batches, classify = batches_of(model, paths), model.logits_only()
    yield from setting.compare(
        "640 × 480, ResNet-18 on the CPU",
        partial(model.predict, paths, progress=False),
        len(paths),
        {"the bare forward pass": lambda: [*map(classify, batches)]},
    )


def onnx(setting: Setting) -> Rows:
    import onnxruntime

    model, options = resnet(), onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Idle threads would go on spinning during torch's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with TemporaryDirectory() as folder:
        model.export_onnx(path := Path(folder, "model.onnx"))
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    stated, classify = model.backbone.preprocessing, model.logits_only()
    pixels = torch.stack([stated.frame(path).pixels for path in repeated(setting.web, 16)])

    def eager(batch: Tensor) -> Tensor:
        return classify(stated.normalize(batch, torch.channels_last))

    for size in (1, 8):
        batches = pixels.split(size)
        yield from setting.compare(
            f"onnxruntime, ResNet-18, batches of {size}",
            lambda batches=batches: [session.run(None, {"pixels": b.numpy()}) for b in batches],
            len(pixels),
            {"eager torch": lambda bs=batches: [*map(eager, bs)]},
        )


PARTS = {part.__name__: part for part in (loaders, card, cpu, onnx)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="small JPEGs; else they are generated")
    parser.add_argument("--camera", type=Path, help="large JPEGs; else 12 MP ones are generated")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with TemporaryDirectory() as scratch:
        kinds = [
            sorted(folder.glob("*.[jJ][pP]*[gG]")) if folder else generated(Path(scratch), *made)
            for folder, made in [
                (args.folder, ((640, 480), 32, 94)),
                (args.camera, ((4032, 3024), 3, 92)),
            ]
        ]
        web, camera = (statistics.mean(path.stat().st_size for path in kind) for kind in kinds)
        print(f"{describe(CPU)}; files of {web / 1e3:.0f} kB and {camera / 1e6:.1f} MB\n")
        print(table_head("Work", "Baseline", "Images a second", "The baseline's", "Speed-up"))
        for name in args.only:
            for row in PARTS[name](Setting(*kinds, args.rounds)):
                print(table_row(row), flush=True)


if __name__ == "__main__":
    main()
