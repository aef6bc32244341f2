"""Configs and tensors to a folder or the Hub and back, in every format so far."""

from mlcls.storage._formats import Saved, blaming_the_config, read, write
from mlcls.storage._hub import download, upload
from mlcls.storage._values import Json, Tensors, as_stored, check_same

__all__ = [
    "Json",
    "Saved",
    "Tensors",
    "as_stored",
    "blaming_the_config",
    "check_same",
    "download",
    "read",
    "upload",
    "write",
]
