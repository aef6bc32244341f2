"""A linear layer that takes the faster route for large products on a CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Below these, reordering the weights for the convolution costs more than it saves.
_MIN_ROWS, _MIN_WEIGHTS = 256, 2**19
# Only AMD has SSE4a. An older torch cannot tell, and keeps the product.
_ON_AMD = hasattr(torch.cpu, "get_capabilities") and torch.cpu.get_capabilities().get("sse4a")


def wide_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. On AMD CPUs, oneDNN's 1×1 convolution is up to twice as fast as MKL's product.

    Intel CPUs keep the product, which is faster there. So does CUDA, since cuDNN would round a
    convolution to TF32.
    """
    if (
        torch.compiler.is_compiling()  # First, so that no graph depends on the batch size.
        or not (_ON_AMD and inputs.is_cpu and inputs.dtype == torch.float32)
        or torch.is_autocast_enabled("cpu")
        or weight.numel() < _MIN_WEIGHTS
        or inputs.shape[:-1].numel() < _MIN_ROWS
    ):
        return F.linear(inputs, weight, bias)
    channels_last = inputs.reshape(1, -1, 1, inputs.shape[-1]).permute(0, 3, 1, 2)
    outputs = F.conv2d(channels_last, weight[:, :, None, None], bias)
    return outputs.permute(0, 2, 3, 1).reshape(*inputs.shape[:-1], -1)


class WideLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return wide_linear(input, self.weight, self.bias)
