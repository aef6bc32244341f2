"""What CUDA refuses, gets wrong or waits for, found without a GPU."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

LONG_MESSAGE = "a device-side message of 250 bytes or more"
NONDETERMINISTIC = "no deterministic CUDA kernel"
PADDED_POOL = "wrong gradients of a padded, channels-last average on older torch"
HOST_READ = "waits for a value from the device"
BLOCKING_COPY = "a blocking copy between host and device"
UNFORKED_DRAW = "draws on the GPU inside a fork of the CPU's generator alone"

# The operators behind the list in the docstring of `torch.use_deterministic_algorithms`. Those
# that raise only for some arguments have that condition. The list also names bilinear and
# trilinear resizing, but `F.interpolate` then takes a deterministic route unless it antialiases.
_ALWAYS = """
    _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward adaptive_max_pool2d_backward
    avg_pool3d_backward fractional_max_pool2d_backward fractional_max_pool3d_backward
    max_unpool2d max_unpool3d grid_sampler_2d_backward grid_sampler_3d_backward
    upsample_linear1d_backward upsample_bicubic2d_backward
    _upsample_bilinear2d_aa_backward _upsample_bicubic2d_aa_backward
    reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward
    nll_loss2d_forward _ctc_loss_backward histc put put_
"""
NO_DETERMINISTIC_KERNEL = dict.fromkeys(_ALWAYS.split(), lambda given: True) | {
    "_embedding_bag_backward": lambda given: given["mode"] == 2,  # the maximum
    "bincount": lambda given: given.get("weights") is not None,
    "median": lambda given: "dim" in given,
    "scatter_reduce": lambda given: given["reduce"] == "prod",
    "scatter_reduce_": lambda given: given["reduce"] == "prod",
}


class CudaRules(TorchDispatchMode):
    """Watch every operator, backward included. `broken` maps each broken rule to its operators.

    Copies and draws tell devices apart, so those two rules need real or fake CUDA tensors.
    """

    def __init__(self):
        super().__init__()
        self.broken, self.operators, self._cpu_forks = {}, set(), 0

    def __enter__(self):
        self._watch_forks = patch("torch.random.fork_rng", self._counted(torch.random.fork_rng))
        self._watch_forks.start()
        return super().__enter__()

    def __exit__(self, *error):
        self._watch_forks.stop()
        return super().__exit__(*error)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        names = (argument.name for argument in operator._schema.arguments)
        given = dict(zip(names, args, strict=False)) | kwargs
        result = operator(*args, **kwargs)
        draws = torch.Tag.nondeterministic_seeded in operator.tags and not given.get("generator")
        verdicts = {
            LONG_MESSAGE: len(given.get("assert_msg", "").encode()) >= 250,
            NONDETERMINISTIC: name in NO_DETERMINISTIC_KERNEL
            and NO_DETERMINISTIC_KERNEL[name](given),
            PADDED_POOL: name == "avg_pool2d_backward" and _is_padded_channels_last(given),
            HOST_READ: _reads_values(operator, given),
            BLOCKING_COPY: _copies_and_waits(name, given, result),
            UNFORKED_DRAW: self._cpu_forks and draws and "cuda" in _devices(result),
        }
        self.operators.add(name)
        for rule in filter(verdicts.get, verdicts):
            self.broken.setdefault(rule, set()).add(name)
        return result

    def _counted(self, fork_rng):
        @contextmanager
        def counted(devices=None, *args, **kwargs):
            cpu_alone = devices is not None and not devices
            self._cpu_forks += cpu_alone
            try:
                with fork_rng(devices, *args, **kwargs):
                    yield
            finally:
                self._cpu_forks -= cpu_alone

        return counted


def _devices(*values):
    return {leaf.device.type for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)}


def _is_padded_channels_last(given):
    features = given["self"]
    # A slice of a channels-last map gets the same kernel, though it is not contiguous.
    return any(given["padding"]) and features.stride(-3) < features.stride(-1)


def _reads_values(operator, given):
    if "indices" in given and isinstance(given["indices"], list | tuple):
        return any(index is not None and index.dtype == torch.bool for index in given["indices"])
    if given.get("output_size") is not None:
        return False
    return bool(
        {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}
    )


def _copies_and_waits(name, given, result):
    if name == "lift_fresh":  # torch.tensor([...], device="cuda")
        return result.is_cuda and result.ndim > 0
    copies = name in ("_to_copy", "copy_", "index", "index_put", "index_put_")
    return copies and len(_devices(given, result)) > 1 and not given.get("non_blocking")


needs_cuda_build = pytest.mark.skipif(
    not torch.cuda.is_available()
    and (not torch.backends.cuda.is_built() or torch.__version__ < "2.11"),
    reason="without a GPU, fake CUDA tensors need a CUDA build of torch 2.11 or newer",
)


@contextmanager
def fake_cuda(autocast=None):
    """Tensors without values may claim to be on CUDA, and follow its autocast to this dtype."""
    # `torch.autocast` would switch itself off on a machine without a GPU.
    before = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", autocast is not None)
    torch.set_autocast_dtype("cuda", autocast or before[1])
    try:
        with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
            yield
    finally:
        torch.set_autocast_enabled("cuda", before[0])
        torch.set_autocast_dtype("cuda", before[1])
        torch.clear_autocast_cache()


def on_fake_cuda(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda")


def move_to_fake_cuda(module):
    """Move what `.cuda()` would move, and so leave behind a tensor that is a plain attribute."""
    for part in module.modules():
        for tensors in (part._parameters, part._buffers):
            tensors.update({k: on_fake_cuda(t) for k, t in tensors.items() if t is not None})
        if "_apply" in vars(type(part)):  # as `LabelRules`, which moves its own tensors
            part._apply(on_fake_cuda)
    return module
