"""Running a model on pixels: in which precision, how many at once, and without waiting for it."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from mlcls._precision import autocast_off
from mlcls.backbone import Backbone, evaluating
from mlcls.inference._workers import usable_cores
from mlcls.photos import Preprocessing

# From images, and any other tensors with a row for each, to tensors with a row for each.
Forward = Callable[..., Sequence[Tensor]]

AMP_DEVICES = ("cuda",)
# On fewer pixels a GPU waits for Python, and autocast's casts only add to that.
FEW_PIXELS = 8 * 224 * 224


class Passes:
    """The passes of one call, in eval mode and without gradients.

    Attributes:
        size: The most images in one pass. It is halved when memory runs out.
        in_flight: How many batches may be under way behind the one that is waited for.
    """

    def __init__(
        self, model: nn.Module, preprocessing: Preprocessing, size: int | None, amp: bool
    ) -> None:
        self._model, self._preprocessing = model, preprocessing
        self._weight = weight = next(model.parameters(), torch.empty(0))
        self._amp = amp and weight.device.type in AMP_DEVICES and weight.dtype == torch.float32
        # Convolutions are faster channels-last, which a user's own trunk may not take.
        is_ours = any(isinstance(part, Backbone) for part in model.modules())
        channels_last = is_ours and (weight.is_cpu or weight.is_cuda)
        self._layout = torch.channels_last if channels_last else torch.contiguous_format
        self.device, self.in_flight = weight.device, int(weight.is_cuda)
        self.size = size or self._default_size()

    @property
    def uses_float16(self) -> bool:
        """A caller's own autocast has precedence."""
        return self._amp and not torch.is_autocast_enabled(self.device.type)

    def start(
        self, forward: Forward, pixels: Tensor, *rows: Tensor, to_host: bool = True
    ) -> Callable[[], list[Tensor]]:
        """Queue the passes over `(N, H, W, C)` uint8, and return what waits for their outputs."""
        half = self.uses_float16 and math.prod(pixels.shape[:3]) >= FEW_PIXELS

        def launch(half: bool) -> list[Tensor]:
            outputs = self._outputs(forward, [pixels, *rows], half)
            finite = [output.isfinite().all() for output in outputs if half]
            outputs = [*map(_to_host, outputs)] if to_host else outputs
            return outputs + ([_to_host(torch.stack(finite))] if half else [])

        outputs, done = launch(half), self._marker()

        def wait() -> list[Tensor]:
            done()
            if not half:
                return outputs
            if outputs[-1].all():
                return outputs[:-1]
            again = launch(half=False)  # Float16 has overflowed.
            self._marker()()
            return again

        return wait

    def images(self, pixels: Tensor) -> Tensor:
        return self._preprocessing.normalize(pixels, self._layout).to(self._weight.dtype)

    def _outputs(self, forward: Forward, inputs: list[Tensor], half: bool) -> list[Tensor]:
        precision = torch.autocast(self.device.type, torch.float16) if half else nullcontext()
        parts, done, count = [], 0, len(inputs[0])
        with evaluating(self._model), torch.no_grad(), precision:
            while done < count:
                pixels, *rows = (tensor[done : done + self.size] for tensor in inputs)
                try:
                    parts.append(forward(self.images(pixels), *rows))
                    done += len(pixels)
                except torch.OutOfMemoryError:
                    if len(pixels) == 1:
                        raise
                    self.size = len(pixels) // 2
        if len(parts) == 1:
            return list(parts[0])
        with autocast_off(self._weight):
            return [torch.cat(pieces) for pieces in zip(*parts, strict=True)]

    def _marker(self) -> Callable[[], object]:
        """What waits for the work that has been queued so far, and for none that follows."""
        if self.device.type != "cuda":
            return tuple
        event = torch.cuda.Event(blocking=True)
        event.record(torch.cuda.current_stream(self.device))
        return event.synchronize

    def _default_size(self) -> int:
        if self.device.type == "cpu":
            # It is faster on small batches, whose activations fit into memory that it can reuse.
            return min(max(8, usable_cores()), 32)
        if self.device.type != "cuda":
            return 32
        gigabytes = torch.cuda.get_device_properties(self.device).total_memory / 1e9
        at_224 = min(8 * gigabytes, 256)
        fitting = at_224 * 224**2 / math.prod(self._preprocessing.input_size[1:])
        return 2 ** round(math.log2(min(max(1, fitting), 256)))


def _to_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=tensor.is_cuda)
