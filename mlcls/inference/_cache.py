"""Features on disk, found again by the contents of the backbone and of each photo.

Each backbone has a file that only grows: a line of JSON with the shapes, then for each photo its
features in float16 and last its digest. So a kill costs one record, and no reader's rows move.
"""

import hashlib
import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn

from mlcls.backbone import SIZE_NOTE, plain_name
from mlcls.photos import READING_VERSION, Photo, Preprocessing

_DIGEST_SIZE = hashlib.sha256().digest_size
# The attributes of a module that change no feature, and the private ones that do.
_IDLE = (
    *("training", "grad_checkpointing", "gradient_checkpointing", "name_or_path", "inplace"),
    "preprocessing",  # A checkpoint's own. The one in use counts separately.
)
_ACTIVE = ("_disable_adapters", "_active_adapter")


@dataclass
class Cache:
    """One backbone's file. Hold its lock to call `repair` or `append`."""

    path: Path
    shapes: list[list[int]] = field(default_factory=list)
    is_list: bool = False
    offsets: dict[bytes, int] = field(default_factory=dict)

    def scan(self) -> int:
        """Find the whole records without writing anything, and return where they end."""
        if not self.path.exists():
            return 0
        with self.path.open("rb") as file:
            if not (header := file.readline()).endswith(b"\n"):
                return 0
            (self.shapes, self.is_list), end = json.loads(header), len(header)
            while end + self._record_size <= os.fstat(file.fileno()).st_size:
                file.seek(end + self._record_size - _DIGEST_SIZE)
                self.offsets[file.read(_DIGEST_SIZE)] = end
                end += self._record_size
        return end

    def repair(self) -> None:
        """Find what others have added, and cut off what a killed run left of a record."""
        with self.path.open("ab") as file:
            file.truncate(self.scan())

    def append(self, digest: bytes, stages: Sequence[Tensor], is_list: bool) -> None:
        """One photo's float16 features, unless those of an equal photo have just been added."""
        if digest in self.offsets:
            return
        with self.path.open("ab") as file:
            if not self.shapes:
                self.shapes, self.is_list = [list(stage.shape) for stage in stages], is_list
                file.write(json.dumps([self.shapes, is_list]).encode() + b"\n")
            self.offsets[digest] = file.tell()
            file.writelines([*(stage.numpy().data for stage in stages), digest])

    def read(self, digests: Sequence[bytes]) -> list[Tensor]:
        widths = [math.prod(shape) for shape in self.shapes]
        rows = torch.empty(len(digests), sum(widths), dtype=torch.float16, device="cpu")
        with self.path.open("rb") as file:  # Mapped pages would count as the process's memory.
            for digest, row in zip(digests, rows.numpy(), strict=True):
                file.seek(self.offsets[digest])
                file.readinto(row)
                if file.read(_DIGEST_SIZE) != digest:
                    raise OSError(f"{self.path} has been replaced; call encode again")
        parts = zip(rows.split(widths, dim=1), self.shapes, strict=True)
        return [part.unflatten(1, shape) for part, shape in parts]

    @property
    def _record_size(self) -> int:
        return 2 * sum(map(math.prod, self.shapes)) + _DIGEST_SIZE


def digest_of_trunk(trunk: nn.Module, preprocessing: Preprocessing, amp: bool) -> str:
    """Differs with any weight, layer, setting or hook, with the preprocessing and with autocast."""
    device = next(trunk.parameters(), torch.empty(0)).device.type
    own = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    autocast = torch.float16 if amp else own
    digest = hashlib.sha256(repr((preprocessing, READING_VERSION, autocast)).encode())
    for module in trunk.modules():
        settings = {
            name: value
            for name, value in vars(module).items()
            if _is_plain(value) and (name in _ACTIVE or not name.startswith(("_", *_IDLE)))
        }
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        # transformers adds its own hooks at the first pass.
        ours = [hook for hook in hooks if not hook.__module__.startswith("transformers.")]
        described = type(module).__name__, sorted(settings.items()), len(ours)
        digest.update(repr(described).encode())
    for name, tensor in trunk.state_dict().items():
        if name.endswith(SIZE_NOTE):
            continue
        digest.update(repr((plain_name(name), tensor.dtype, tensor.shape)).encode())
        digest.update(tensor.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def digest_of_photo(photo: Photo, preprocessing: Preprocessing) -> bytes:
    """Of the contents, since a copy or an archive can keep a changed file's date and size."""
    if isinstance(photo, str | os.PathLike):
        return hashlib.sha256(Path(photo).read_bytes()).digest()
    if isinstance(photo, bytes):
        return hashlib.sha256(photo).digest()
    return hashlib.sha256(preprocessing.frame(photo).pixels.numpy().tobytes()).digest()


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, dict):
        return _is_plain(list(value.items()))
    return isinstance(value, int | float | str)
