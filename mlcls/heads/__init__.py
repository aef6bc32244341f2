"""Heads, which turn a feature map (B, D, H, W) into a named tuple that starts with `logits`."""

from mlcls.heads.registry import Head, HeadInput, HeadOutput, create_head, list_heads, register_head
from mlcls.heads.selection import select_classes

# Importing a head registers it, so this is the order of `list_heads()`.
# isort: off
from mlcls.heads.pooling import AvgPoolHead, MaxPoolHead, PoolingOutput
from mlcls.heads.add_gcn import ADDGCNHead, ADDGCNOutput
from mlcls.heads.cadm import CADMHead, CADMOutput
from mlcls.heads.mladg import MLADGHead, MLADGOutput
from mlcls.heads.interventional import InterventionalHead, InterventionalOutput
from mlcls.heads.ml_gcn import MLGCNHead, MLGCNOutput
from mlcls.heads.csra import CSRAHead, CSRAOutput
from mlcls.heads.ml_decoder import MLDecoderHead, MLDecoderOutput
from mlcls.heads.query2label import Query2LabelHead, Query2LabelOutput
from mlcls.heads.linear import LinearHead, LinearOutput
from mlcls.heads.lse_pool import LSEPoolHead, LSEPoolOutput
from mlcls.heads.text_match import TextMatchHead, TextMatchOutput

__all__ = [
    "ADDGCNHead",
    "ADDGCNOutput",
    "AvgPoolHead",
    "CADMHead",
    "CADMOutput",
    "CSRAHead",
    "CSRAOutput",
    "Head",
    "HeadInput",
    "HeadOutput",
    "InterventionalHead",
    "InterventionalOutput",
    "LSEPoolHead",
    "LSEPoolOutput",
    "LinearHead",
    "LinearOutput",
    "MLADGHead",
    "MLADGOutput",
    "MLDecoderHead",
    "MLDecoderOutput",
    "MLGCNHead",
    "MLGCNOutput",
    "MaxPoolHead",
    "PoolingOutput",
    "Query2LabelHead",
    "Query2LabelOutput",
    "TextMatchHead",
    "TextMatchOutput",
    "create_head",
    "list_heads",
    "register_head",
    "select_classes",
]
