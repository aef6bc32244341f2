"""Peers that no package offers: the equations, computed in the order in which they are printed."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mlcls.heads import ADDGCNHead


def add_gcn(head: ADDGCNHead, features: Tensor) -> Tensor:
    """The logits of an `official=True` head, from its weights."""
    transform, static, dynamic = head.attention.transform, head.static, head.dynamic
    class_weight = head.class_maps.weight[:, :, None, None]
    map_logits = F.conv2d(features, class_weight).flatten(2).amax(dim=2)
    attention = F.conv2d(features, class_weight).flatten(2).sigmoid()
    projected = F.conv2d(features, transform.weight[:, :, None, None], transform.bias)
    nodes = attention @ projected.flatten(2).mT

    hidden = nodes + _lrelu(static.transform(_lrelu(static.adjacency @ nodes)))
    context = _lrelu(dynamic.norm(dynamic.context(hidden.mean(dim=1))))
    graph = dynamic.edges(torch.cat([context[:, None].expand_as(hidden), hidden], dim=2)).sigmoid()
    final = nodes + _lrelu(dynamic.transform(_lrelu(graph @ hidden)))
    all_pairs = F.linear(final, head.classifier.weight, head.classifier.bias)
    return (map_logits + all_pairs.diagonal(dim1=1, dim2=2)) / 2


def crop_and_erase(images: Tensor, maps: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    """Both views, image by image, from one attention map (B, 1, h, w) each."""
    crops, erased, (height, width) = [], [], images.shape[2:]
    pad_y, pad_x = round(0.1 * height), round(0.1 * width)
    for image, attention in zip(images, maps, strict=True):
        rows, columns = _marked(attention, image, threshold).nonzero(as_tuple=True)
        top, bottom = max(int(rows.min()) - pad_y, 0), min(int(rows.max()) + 1 + pad_y, height)
        left, right = max(int(columns.min()) - pad_x, 0), min(int(columns.max()) + 1 + pad_x, width)
        box = image[None, :, top:bottom, left:right]
        crops.append(F.interpolate(box, (height, width), mode="bilinear")[0])
        # In training each view draws a map of its own, so this one is enlarged again.
        erased.append(image * ~_marked(attention, image, threshold))
    return torch.stack(crops), torch.stack(erased)


def _marked(attention: Tensor, image: Tensor, threshold: float) -> Tensor:
    enlarged = F.interpolate(attention[None], image.shape[1:], mode="bilinear")[0, 0]
    return enlarged >= threshold * enlarged.max()


def _lrelu(values: Tensor) -> Tensor:
    return F.leaky_relu(values, 0.2)
