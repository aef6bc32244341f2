"""From photos to labels, boxes and features, and the decisions that turn logits into labels."""

from mlcls.inference._batches import Batches, OnError
from mlcls.inference._decisions import Decisions, Fingerprint, rules_of
from mlcls.inference._export import export_onnx
from mlcls.inference._locating import locate
from mlcls.inference.encoding import Features, encode
from mlcls.inference.predicting import Prediction, pool_tiles, predict_logits, predict_stream

__all__ = [
    "Batches",
    "Decisions",
    "Features",
    "Fingerprint",
    "OnError",
    "Prediction",
    "encode",
    "export_onnx",
    "locate",
    "pool_tiles",
    "predict_logits",
    "predict_stream",
    "rules_of",
]
