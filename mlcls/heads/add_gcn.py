"""ADD-GCN: semantic attention, then a static and a per-image label graph."""

from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn

from mlcls._checks import check_choice, check_features, check_sizes
from mlcls._precision import autocast_off
from mlcls.heads.registry import register_head
from mlcls.labels.graphs import check_num_nodes
from mlcls.layers import ClassActivationMap, DynamicGraphConv, SemanticAttention, StaticGraphConv
from mlcls.layers.classifier import ClassWiseLinear, Prior, prior_bias
from mlcls.layers.maps import max_positions, output_maps, score_positions

Graphs = Literal[
    "static_dynamic", "dynamic_static", "static", "dynamic", "add", "multiply", "concat", "none"
]


class ADDGCNOutput(NamedTuple):
    """What `ADDGCNHead` returns.

    Attributes:
        logits: (B, K), the mean of the two streams.
        maps: (B, K, H, W), the class maps S, without dropout.
        adjacency: (B, K, K), each image's graph. Rows receive and sum to 1, and a column is high if
            its class seems present. Without a dynamic graph it repeats the static one, or the
            identity.
        map_logits: (B, K), each map's maximum.
        graph_logits: (B, K), read from the nodes after the graphs.
    """

    logits: Tensor
    maps: Tensor
    adjacency: Tensor
    map_logits: Tensor
    graph_logits: Tensor


@register_head(
    "add_gcn",
    class_axes={
        "class_maps.weight": 0,
        "map_bias": 0,
        "static.adjacency": (0, 1),
        "dynamic.edges.weight": 0,
        "dynamic.edges.bias": 0,
        "classifier.weight": 0,
        "classifier.bias": 0,
    },
    upgrade=lambda options: {"gated": False} | options,
)
class ADDGCNHead(nn.Module):
    """`add_gcn`: class vectors that exchange messages on a graph predicted for each image.

    Ye et al., "Attention-Driven Dynamic Graph Convolutional Network for Multi-Label Image
    Recognition", ECCV 2020.

        S = class maps of x;   V = LayerNorm(SemanticAttention(x, S))
        s[k] = (max_n S[k,n] + q[k]·V[k] + r[k]) / 2, without gradient
        H = V + StaticGraphConv(V);   Z = V + DynamicGraphConv(H, s)
        z[k] = (max_n S[k,n] + q[k]·Z[k] + r[k]) / 2

    Args:
        num_classes: K, at most 32,768. Time and memory grow with K².
        width: Of the class vectors. Defaults to 256, or to the authors' 1024 with `official`.
        graphs: The paper's ablation: both graphs in either order, one alone, both in parallel
            and joined by `"add"`, `"multiply"` or `"concat"`, or `"none"`.
        official: Compute exactly what the authors' code does. That form has no LayerNorm, needs
            two images per training batch, and ignores autocast, since its sums outgrow float16.
        gated: Weigh each sender by s, its logit before the graphs. Without that, training drives
            every edge to 1 for every image. Defaults to True, or to False with `official`.
        dropout: The share of feature channels dropped. Defaults to 0.2, or to 0 with `official`.
        prior: The share of images with a label, as one number or one per class.
        detach_weight: Keep the classifier out of the gradient of a loss on `maps`.

    Shapes:
        features (B, D, H, W) → `ADDGCNOutput`

    Examples:
        >>> import torch
        >>> ADDGCNHead(64, 5)(torch.randn(2, 64, 7, 7)).adjacency.shape
        torch.Size([2, 5, 5])
    """

    # The graphs can raise a logit whose whole map is negative, so 0 marks nothing in a map.
    maps_have_offset = True

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        *,
        width: int | None = None,
        graphs: Graphs = "static_dynamic",
        official: bool = False,
        gated: bool | None = None,
        dropout: float | None = None,
        prior: Prior = 0.05,
        detach_weight: bool = False,
    ) -> None:
        super().__init__()
        if width is None:
            width = 1024 if official else 256
        if dropout is None:
            dropout = 0.0 if official else 0.2
        check_sizes(in_channels=in_channels, num_classes=num_classes, width=width)
        check_choice("graphs", graphs, get_args(Graphs))
        check_num_nodes(num_classes)
        self.num_classes = num_classes
        self.detach_weight = detach_weight
        self.width = width
        self.graphs = graphs
        self.official = official
        self.gated = not official if gated is None else gated
        self.dropout = nn.Dropout2d(dropout)
        self.class_maps = ClassActivationMap(in_channels, num_classes)
        self.map_bias = None if official else prior_bias(prior, num_classes)
        self.attention = SemanticAttention(in_channels, width, official=official)
        self.norm = nn.Identity() if official else nn.LayerNorm(width)
        if graphs not in ("dynamic", "none"):
            self.static = StaticGraphConv(width, num_classes)
        if graphs not in ("static", "none"):
            self.dynamic = DynamicGraphConv(width, num_classes, official=official)
            if self.gated:  # The other form's state dict must not load as if it were this one's.
                self.register_buffer("gated_form", torch.ones(()))
        node_width = 2 * width if graphs == "concat" else width
        self.classifier = ClassWiseLinear(node_width, num_classes, prior)

    def forward(self, features: Tensor, *, with_maps: bool = True) -> ADDGCNOutput:
        return self.forward_with_vectors(features, with_maps=with_maps)[0]

    def forward_with_vectors(
        self, features: Tensor, *, with_maps: bool = True
    ) -> tuple[ADDGCNOutput, Tensor]:
        """The output, and Z, the vector that each class is scored from: (B, K, `width`).

        With `graphs="concat"` they are twice as wide.
        """
        check_features(features, self.class_maps.channels)
        if self.official:
            with autocast_off(features):
                return self._classify(features.to(self.class_maps.weight.dtype), with_maps)
        return self._classify(features, with_maps)

    def _classify(self, features: Tensor, with_maps: bool) -> tuple[ADDGCNOutput, Tensor]:
        dropped, weights = self.dropout(features), (self.class_maps.weight, self.map_bias)
        maps = score_positions(dropped, *weights)
        nodes = self.norm(self.attention(dropped, maps))
        map_logits = max_positions(maps)
        nodes, adjacency = self._propagate(nodes, map_logits)
        graph_logits = self.classifier(nodes)
        logits = (map_logits + graph_logits) / 2
        maps = output_maps(
            self, score_positions, features, *weights, reuse=maps, with_maps=with_maps
        )
        return ADDGCNOutput(logits, maps, adjacency, map_logits, graph_logits), nodes

    def _propagate(self, nodes: Tensor, map_logits: Tensor) -> tuple[Tensor, Tensor]:
        batch = nodes.shape[0]
        if self.graphs == "none":
            identity = torch.eye(self.num_classes, dtype=nodes.dtype, device=nodes.device)
            return nodes, identity.expand(batch, -1, -1)
        if self.graphs == "static":
            return nodes + self.static(nodes), self.static.adjacency.repeat(batch, 1, 1)

        gate = None
        if self.gated:
            alone = nodes.repeat(1, 1, 2) if self.graphs == "concat" else nodes
            verdict = self.classifier(alone)
            gate = torch.lerp(map_logits.to(verdict.dtype), verdict, 0.5).detach()
        if self.graphs == "static_dynamic":
            update, adjacency = self.dynamic(nodes + self.static(nodes), gate)
            return nodes + update, adjacency

        update, adjacency = self.dynamic(nodes, gate)
        if self.graphs == "dynamic_static":
            update = self.static(nodes + update)
        elif self.graphs == "add":
            update = self.static(nodes) + update
        elif self.graphs == "multiply":
            update = self.static(nodes) * update
        elif self.graphs == "concat":
            return torch.cat([nodes + self.static(nodes), nodes + update], dim=-1), adjacency
        return nodes + update, adjacency
