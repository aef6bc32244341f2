"""MLADG: multi-level attention, label-guided attention and a dynamic label graph."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from mlcls._checks import check_sizes
from mlcls._precision import at_least_float32
from mlcls.heads.ml_gcn import LabelGCN
from mlcls.heads.registry import register_head
from mlcls.labels import normalize_graph
from mlcls.labels.graphs import check_num_nodes, private_graph
from mlcls.layers import ClassAttention, GraphAttention, LabelGuidedAttention, MultiLevelAttention
from mlcls.layers.classifier import ClassWiseLinear, Prior
from mlcls.layers.maps import max_positions, mean_positions, output_maps, score_positions


class MLADGOutput(NamedTuple):
    """What `MLADGHead` returns.

    Attributes:
        logits: (B, K).
        maps: (B, K, H, W), the class maps S, on the last stage's grid and without dropout.
        adjacency: (B, K, K), the last graph attention, averaged over its heads. Rows receive. It
            is the label graph, reweighted for each image, and does not show what is present.
    """

    logits: Tensor
    maps: Tensor
    adjacency: Tensor


@register_head(
    "mladg",
    reads=lambda options: 3 if options["multi_level"] else "map",
    class_axes={
        "label_gcn.adjacency": (0, 1),
        "label_gcn.vectors": 0,
        "class_attention.class_maps.weight": 0,
        "class_attention.scale": 0,
        "class_attention.shift": 0,
        "classifier.weight": 0,
        "classifier.bias": 0,
    },
    upgrade=lambda options: {"width": 512} | options,
)
class MLADGHead(nn.Module):
    """`mladg`: evidence from several stages, passed between labels by graph attention.

    "Multi Level Attention based Dynamic Graph", from the journal Computer Engineering. The paper
    gives no widths, classifier or normalisation. The first and last lines are largely our reading.

        v    = dropout(ReLU(3×3 mean of MultiLevelAttention(stages)))
        x, S = ClassAttention(v);   h = LabelGuidedAttention(v, e)
        Â    = normalize_graph(G + I);   g = Â·lrelu(Â e W₁)·W₂
        node = Linear([g ; x + h]), then node ← node + ELU(GraphAttention(node, Â)), `depth` times
        z[k] = mean_n S[k,n] + max_n S[k,n] / 2 + q[k]·LayerNorm(node[k]) + r[k]

    Args:
        in_channels: The widths of the stages, from shallow to deep, or of a single one.
        num_classes: K, at most 32,768. Time and memory grow with K².
        graph: G, (K, K), such as `fuse_graphs` gives. Without one, all labels are neighbours.
        label_vectors: e, (K, E). Without them, they are learnt.
        width: Of v.
        node_width: Of the graph's nodes.
        num_heads: Of the graph attention. It must divide `node_width`.
        depth: The number of graph-attention layers.
        multi_level: `False` reads the last stage alone.
        class_attention: `False` puts the mean of v in place of x. There is no S then, and `maps`
            holds the label-guided attention. With `multi_level=False`, the paper's first ablation.
        label_guided: `False` leaves h out, the second.
        dynamic_graph: `False` runs the graph attention on g alone and joins the image afterwards,
            so that all images share one graph, the third.
        map_logits: `False` leaves S out of z, so that all evidence passes the graph, as in the
            paper.
        smooth: `False` leaves the 3×3 mean out, which blurs the sharp patches of a transformer.
        dropout: The share of channels dropped from each stage and from v.
        prior: The share of images with a label, as one number or one per class.
        detach_weight: Keep the head's weights out of the gradient of a loss on `maps`.

    Shapes:
        stages [(B, D_l, H_l, W_l), ...] or features (B, D, H, W) → `MLADGOutput`

    Examples:
        >>> import torch
        >>> stages = [torch.randn(2, 32, 14, 14), torch.randn(2, 64, 7, 7)]
        >>> MLADGHead([32, 64], 5, graph=torch.rand(5, 5))(stages).maps.shape
        torch.Size([2, 5, 7, 7])
    """

    def __init__(
        self,
        in_channels: int | Sequence[int],
        num_classes: int,
        *,
        graph: Tensor | None = None,
        label_vectors: Tensor | None = None,
        width: int = 384,
        node_width: int = 128,
        num_heads: int = 4,
        depth: int = 2,
        multi_level: bool = True,
        class_attention: bool = True,
        label_guided: bool = True,
        dynamic_graph: bool = True,
        map_logits: bool = True,
        smooth: bool = True,
        dropout: float = 0.3,
        prior: Prior = 0.05,
        detach_weight: bool = False,
    ) -> None:
        super().__init__()
        check_sizes(num_classes=num_classes, width=width, node_width=node_width, depth=depth)
        check_num_nodes(num_classes)
        if not class_attention and (detach_weight or not label_guided):
            raise ValueError(
                "expected label_guided=True and detach_weight=False with class_attention=False, "
                "since the label-guided attention then gives the maps"
            )
        self.num_classes = num_classes
        self.detach_weight = detach_weight
        self.multi_level = multi_level
        self.dynamic_graph = dynamic_graph
        self.map_logits = map_logits and class_attention
        self.smooth = smooth
        widths = list(in_channels) if isinstance(in_channels, Sequence) else [in_channels]
        widths = widths if multi_level else widths[-1:]
        self.levels = MultiLevelAttention(widths, width, dropout=dropout)
        self.dropout = nn.Dropout2d(dropout)

        if graph is None:
            graph = torch.full((num_classes, num_classes), 1 / num_classes)
        adjacency = normalize_graph(private_graph(graph, num_classes) + torch.eye(num_classes))
        self.label_gcn = LabelGCN(adjacency, label_vectors, node_width, node_width)
        self.class_attention = ClassAttention(width, num_classes) if class_attention else None
        vector_size = self.label_gcn.vectors.shape[1]
        self.label_attention = LabelGuidedAttention(width, vector_size) if label_guided else None
        self.join = nn.Linear(node_width + width, node_width)
        self.graph_layers = nn.ModuleList(
            GraphAttention(node_width, num_heads=num_heads) for _ in range(depth)
        )
        self.norm = nn.LayerNorm(node_width)
        self.classifier = ClassWiseLinear(node_width, num_classes, prior)

    def forward(
        self, features: Tensor | Sequence[Tensor], *, with_maps: bool = True
    ) -> MLADGOutput:
        return self.forward_with_vectors(features, with_maps=with_maps)[0]

    def forward_with_vectors(
        self, features: Tensor | Sequence[Tensor], *, with_maps: bool = True
    ) -> tuple[MLADGOutput, Tensor]:
        """The output, and the vector that each class is scored from: (B, K, `node_width`)."""
        stages = [features] if isinstance(features, Tensor) else list(features)
        stages = self.levels.standardise(stages if self.multi_level else stages[-1:])
        blend = self.dropout(self._smooth(self.levels(stages, standardised=True)).relu())
        evidence, maps = self._gather(blend)

        labels = self.label_gcn()[None]
        if self.dynamic_graph:
            nodes, adjacency = self._propagate(self._join(labels, evidence))
        else:
            labels, adjacency = self._propagate(labels)
            nodes, adjacency = self._join(labels, evidence), adjacency.repeat(maps.shape[0], 1, 1)
        nodes = self.norm(nodes)
        logits = self.classifier(nodes)
        if self.map_logits:
            logits = (logits + mean_positions(maps)).add(max_positions(maps), alpha=0.5)
        classifier = self.class_attention.class_maps.weight if self.class_attention else None
        weights = classifier, *self.levels.parameters()
        maps = output_maps(self, self._score, stages, *weights, reuse=maps, with_maps=with_maps)
        return MLADGOutput(logits, maps, adjacency), nodes

    def _gather(self, blend: Tensor) -> tuple[Tensor, Tensor]:
        """x + h, and the maps."""
        if self.label_attention is None:
            assert self.class_attention is not None
            return self.class_attention(blend)
        guided, maps = self.label_attention(blend, self.label_gcn.vectors)
        if self.class_attention is None:
            return mean_positions(blend)[:, None] + guided, maps
        attended, maps = self.class_attention(blend)
        return attended + guided, maps

    def _smooth(self, blend: Tensor) -> Tensor:
        if not self.smooth:
            return blend
        # The zeros count: a mean of fewer cells varies more, and draws the peaks to the border.
        # A convolution is six times as quick as torch's average pooling.
        width = blend.shape[1]
        return F.conv2d(blend, blend.new_full((width, 1, 3, 3), 1 / 9), padding=1, groups=width)

    def _score(self, stages: list[Tensor], weight: Tensor | None, *of_levels: Tensor) -> Tensor:
        names = [name for name, _ in self.levels.named_parameters()]
        named = dict(zip(names, of_levels, strict=True))
        options = {"with_dropout": False, "standardised": True}
        blend = functional_call(self.levels, named, (stages,), options)
        blend = self._smooth(blend).relu()
        return self._gather(blend)[1] if weight is None else score_positions(blend, weight)

    def _join(self, labels: Tensor, evidence: Tensor) -> Tensor:
        return self.join(torch.cat([labels.expand(evidence.shape[0], -1, -1), evidence], dim=-1))

    def _propagate(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        log_graph = at_least_float32(self.label_gcn.adjacency).log()
        for layer in self.graph_layers:
            update, attention = layer(nodes, log_graph=log_graph)
            nodes = nodes + F.elu(update)
        return nodes, attention.mean(dim=1)
