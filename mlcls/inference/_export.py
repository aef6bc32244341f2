"""A model, its normalisation and its decisions as one ONNX file."""

import copy
import json
import os
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn

from mlcls.inference._decisions import Decisions
from mlcls.photos import Preprocessing


class _Tagger(nn.Module):
    def __init__(
        self, classify: nn.Module, preprocessing: Preprocessing, decisions: Decisions
    ) -> None:
        super().__init__()
        self.classify, self.preprocessing, self.decisions = classify, preprocessing, decisions

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.classify(self.preprocessing.normalize(pixels))
        return self.decisions.probabilities(logits).float(), self.decisions.chosen(logits)


def export_onnx(
    classify: nn.Module,
    preprocessing: Preprocessing,
    decisions: Decisions,
    path: str | os.PathLike[str],
) -> None:
    """Write the file, once onnxruntime has given the model's answers from it."""
    if missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if not find_spec(name)]:
        raise ImportError(f"export_onnx needs {', '.join(missing)}: pip install 'mlcls[onnx]'")
    if preprocessing.tiles != 1:
        raise ValueError(
            f"expected tiles=1, since an ONNX file takes images at the model's size, got "
            f"{preprocessing.tiles}; set model.tiles = 1, and tune any thresholds again"
        )
    path = Path(os.path.realpath(path))
    if path.is_dir():
        raise IsADirectoryError(f"expected the path of a file, such as {path / 'model.onnx'}")
    size = 4 * sum(tensor.numel() for tensor in [*classify.parameters(), *classify.buffers()])
    if size >= 2**31:
        raise ValueError(
            f"expected less than the 2 GiB of weights that one ONNX file holds, got "
            f"{size / 2**30:.1f}; torch.onnx.export(model.logits_only(), ...) writes them beside it"
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        TemporaryDirectory(prefix=".onnx-", dir=path.parent) as folder,
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        tagger = _Tagger(_in_float32_on_cpu(classify), preprocessing, decisions).eval()
        pixels, draft = _noise(*preprocessing.input_size), Path(folder, "model.onnx")
        expected, _ = tagger(pixels)
        if expected.isnan().any():
            raise ValueError("expected logits without NaN; the training has probably diverged")
        with draft.open("wb") as file:
            file.write(_serialized(tagger, pixels[:2], _metadata(tagger, expected.shape[1])))
            file.flush()
            os.fsync(file.fileno())
        _check_answers(draft, pixels, expected)
        draft.replace(path)


def _in_float32_on_cpu(module: nn.Module) -> nn.Module:
    """A copy that takes no room on a GPU, and shares the weights that need no conversion."""
    converted = {}
    for tensor in [*module.parameters(), *module.buffers()]:
        dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
        value = tensor.detach().to("cpu", dtype).contiguous()
        if isinstance(tensor, nn.Parameter):
            value = nn.Parameter(value, tensor.requires_grad)
        converted[id(tensor)] = value
    return copy.deepcopy(module, converted).train()  # which empties caches such as LeViT's


def _noise(channels: int, height: int, width: int) -> Tensor:
    """Three images of noise, each on a colour of its own, so that their answers differ."""
    seeded = torch.Generator().manual_seed(0)
    noise, colours = (
        torch.randint(128, (3, *sides, channels), generator=seeded, device="cpu")
        for sides in [(height, width), (1, 1)]
    )
    return (noise + colours).byte()


def _metadata(tagger: _Tagger, num_classes: int) -> dict[str, str]:
    preprocessing, decisions = tagger.preprocessing, tagger.decisions
    entries = {
        "class_names": [decisions.name(k) for k in range(num_classes)],
        "single_label": decisions.single_label,
        "input_size": preprocessing.input_size,
        "resizing": preprocessing.resizing | {"fill": preprocessing.fill},
        "value_range": preprocessing.value_range,
    }
    return {key: json.dumps(value) for key, value in entries.items()}


def _serialized(tagger: _Tagger, pixels: Tensor, metadata: dict[str, str]) -> bytes:
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    # Left to trace the model itself, the ONNX exporter would settle for a fixed batch size.
    traced = torch.export.export(tagger, (pixels,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    program = torch.onnx.export(
        traced,
        input_names=["pixels"],
        output_names=["probabilities", "labels"],
        dynamic_shapes=[{0: "batch"}],
        verbose=False,
    )
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # Each node holds a stack trace with our paths.
    program.model.metadata_props.update(metadata)
    return program.model_proto.SerializeToString()


def _check_answers(file: Path, pixels: Tensor, expected: Tensor) -> None:
    """An operator can be translated wrongly, and a batch of one can take a path of its own."""
    import onnxruntime

    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    for count in (1, len(pixels)):
        (answer,) = session.run(["probabilities"], {"pixels": pixels[:count].numpy()})
        actual, wanted = torch.from_numpy(answer), expected[:count]
        if actual.shape != wanted.shape or not actual.allclose(wanted, rtol=1e-2, atol=1e-4):
            raise RuntimeError(
                f"expected the model's probabilities from the ONNX graph, got others for a batch "
                f"of {count}, so nothing was written; a layer draws random numbers, depends on the "
                "batch or is translated wrongly. torch.onnx.export(..., verify=True, report=True) "
                "helps to find it"
            )
