import subprocess
import sys
from io import BytesIO
from itertools import pairwise

import numpy as np
import pytest
import torch
from matplotlib import rc_context
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image
from torch.testing import assert_close
from torch.utils.data import TensorDataset

from mlcls import metrics, plot
from mlcls.transforms import (
    Compose,
    HorizontalFlip,
    RandomAffine,
    Rotate90,
    Scale,
    Tile,
    Translate,
    attention_crop,
    attention_erase,
)

NAMES = ["cat", "dog", "bus"]
ODD_NAMES = [r"$\nonsense{$", "_hidden", "$5_or_$10"]
STATISTICS = {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.4)}
FIGURES = {
    "heatmaps": lambda images, maps, names: plot.heatmaps(images, maps, class_names=names),
    "consistency": lambda images, maps, names: plot.consistency(
        images, maps, maps, RandomAffine(degrees=20).draw(images), class_names=names, top_k=3
    ),
    "label_graph": lambda images, maps, names: plot.label_graph(maps[0, :, 0, :3], names),
    "average_precision": lambda images, maps, names: plot.average_precision(
        maps[0, :, 0, 0].sigmoid(), names
    ),
    "worst_errors": lambda images, maps, names: plot.worst_errors(
        images,
        metrics.worst_errors(maps[:, :, 0, 0] * 0, torch.ones(1, 3), from_logits=True),
        names,
    ),
    "attention_views": lambda images, maps, names: plot.attention_views(images, maps),
}


def layer(panel, index):
    return torch.from_numpy(np.asarray(panel.images[index].get_array())).float()


def photo(panel):
    return layer(panel, 0).permute(2, 0, 1)


def titles(figure):
    return [panel.get_title() for panel in figure.axes]


def normalised(photos):
    mean, std = (torch.tensor(value)[:, None, None] for value in STATISTICS.values())
    return (photos - mean) / std


@pytest.mark.parametrize("name", FIGURES)
def test_any_tensor_is_drawn_and_odd_names_stay_text(name, device):
    images = torch.randn(1, 3, 16, 24, device=device).bfloat16().requires_grad_()
    maps = torch.randn(1, 3, 2, 3, device=device).bfloat16().requires_grad_()
    svg = BytesIO()
    with rc_context({"svg.fonttype": "none"}):
        FIGURES[name](images, maps, ODD_NAMES).savefig(svg, format="svg")
    if name != "attention_views":
        score = " 0.50" if name == "worst_errors" else ""
        assert all(f">{text}{score}</text>" in svg.getvalue().decode() for text in ODD_NAMES)


def test_heatmaps_show_each_images_top_classes_with_their_scores():
    images, maps = torch.rand(2, 3, 8, 12), torch.randn(2, 3, 8, 12)
    scores = torch.tensor([[0.1, 0.9, 0.5], [0.75, 0.0, 0.25]])
    figure = plot.heatmaps(
        normalised(images), maps, scores, class_names=NAMES, top_k=2, **STATISTICS
    )
    assert titles(figure) == ["", "dog 0.90", "bus 0.50", "", "cat 0.75", "bus 0.25"]
    assert_close(photo(figure.axes[3]), images[1])
    shown = maps[1, 2]
    assert_close(layer(figure.axes[5], 1), (shown - shown.min()) / (shown.max() - shown.min()))


def test_heat_lands_on_its_cell_whatever_the_users_settings():
    maps = torch.zeros(1, 1, 2, 4)
    maps[0, 0, 0, 3] = 1
    with rc_context({"image.origin": "lower"}):
        figure = plot.heatmaps(torch.zeros(1, 1, 20, 40), maps)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    box = figure.axes[1].get_window_extent()
    pixels = np.asarray(canvas.buffer_rgba())[::-1, :, :3].sum(2)
    inside = pixels[int(box.y0) + 2 : int(box.y1) - 2, int(box.x0) + 2 : int(box.x1) - 2][::-1]
    row, column = np.unravel_index(inside.argmax(), inside.shape)
    assert (2 * row // inside.shape[0], 4 * column // inside.shape[1]) == (0, 3)


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (None, ["dog", "bus", "cat"] * 2),
        (["bus", 0], ["bus", "cat"] * 2),
        (np.array([1]), ["dog"] * 2),
        (torch.tensor([[2], [0]]), ["bus", "cat"]),
    ],
)
def test_classes_are_chosen_by_mean_name_or_index(classes, expected):
    maps = torch.tensor([0.0, 2, 1])[:, None, None].expand(2, 3, 2, 2)
    figure = plot.heatmaps(torch.rand(2, 3, 8, 8), maps, class_names=NAMES, classes=classes)
    assert [title for title in titles(figure) if title] == expected


def test_a_constant_map_has_no_heat():
    figure = plot.heatmaps(torch.rand(1, 3, 9, 9), torch.full((1, 1, 7, 7), 0.3))
    assert layer(figure.axes[1], 1).eq(0).all()


def test_images_without_statistics_are_kept_or_squeezed_but_never_clipped():
    ramp = torch.linspace(0, 1, 6).expand(1, 3, 2, 6)
    cases = (ramp / 2, ramp / 2), (4 * ramp - 2, ramp), ((255 * ramp).round().byte(), ramp)
    for images, expected in cases:
        assert_close(photo(plot.heatmaps(images, torch.rand(1, 1, 1, 1)).axes[0]), expected[0])


def test_twins_share_a_scale_and_cells_without_a_counterpart_are_hidden():
    images, maps = torch.rand(1, 3, 4, 4), torch.linspace(0, 1, 16).view(1, 1, 4, 4)
    transform = Compose([HorizontalFlip(), Translate(right=0.25)])
    figure = plot.consistency(images, maps, transform(maps) + 1, transform)
    _, moved, twin = figure.axes
    assert twin.get_title().endswith("error 1")
    assert_close(photo(twin), transform(images)[0])
    assert_close(layer(moved, 1), transform(maps)[0, 0] / 2)
    assert_close(layer(twin, 1), layer(moved, 1) + 0.5)
    assert layer(moved, 2)[..., 3].tolist() == [[1, 0, 0, 0]] * 4


def test_twins_may_differ_in_size_and_shape():
    transform = Compose([Rotate90(), Scale(0.5)])
    inputs = torch.rand(1, 3, 16, 32), torch.rand(1, 2, 4, 8), torch.rand(1, 2, 4, 2)
    figure = plot.consistency(*inputs, transform)
    assert [layer(panel, 1).shape for panel in figure.axes] == [(16, 32), (16, 8), (16, 8)]


def test_attention_views_are_those_of_the_heaviest_map():
    images, attention = torch.rand(1, 3, 40, 60), torch.zeros(1, 3, 4, 6)
    attention[0, 0, 0, 0], attention[0, 2, 1, 4] = 1, 2
    image, heat, crop, erased = plot.attention_views(
        normalised(images), attention, **STATISTICS
    ).axes
    crops, boxes = attention_crop(images, attention[:, 2:], threshold=0.5, return_boxes=True)
    assert heat.get_title() == "attention map 2"
    assert image.patches[0].get_xy()[[0, 2]].flatten().tolist() == boxes[0].tolist()
    assert_close(photo(crop), crops[0])
    seen = attention_erase(normalised(images), attention[:, 2:], threshold=0.35)
    assert_close(normalised(photo(erased)), seen[0])


@pytest.mark.parametrize(("low", "limits"), [(0, (0, 2)), (-1, (-2, 2))])
def test_a_graph_has_receivers_as_rows(low, limits):
    graph = torch.tensor([[low, 2.0], [0.5, 0.0]])
    axes = plot.label_graph(graph, ["a", "b"]).axes[0]
    assert_close(layer(axes, 0), graph)
    assert (axes.get_ylabel(), axes.images[0].get_clim()) == ("receiver", limits)


def test_bars_are_sorted_and_a_class_without_positives_is_marked():
    figure = plot.average_precision(torch.tensor([torch.nan, 0.25, 0.75]), NAMES)
    axes = figure.axes[0]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["bus", "dog", "cat"]
    assert [bar.get_width() for bar in axes.patches] == [75, 25, 0]
    assert [text.get_text() for text in axes.texts] == ["75.0", "25.0", "no positives"]
    assert figure.get_suptitle().endswith("mean 50.0")


def test_bars_show_gains_and_losses_over_a_baseline():
    ap, baseline = torch.tensor([[torch.nan, 0.25, 0.75], [torch.nan, 0.5, 0.625]])
    figure = plot.average_precision(ap, NAMES, baseline=baseline)
    axes = figure.axes[0]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["bus", "dog", "cat"]
    assert [bar.get_width() for bar in axes.patches] == [12.5, -25, 0]
    assert [text.get_text() for text in axes.texts] == ["+12.5", "-25.0", "no positives"]
    assert axes.get_xlim()[0] < -25 < 12.5 < axes.get_xlim()[1]
    with pytest.raises(ValueError, match=r"baseline in \[0, 1\]"):
        plot.average_precision(ap, baseline=100 * baseline)


@pytest.mark.parametrize(
    ("function", "shape"), [(plot.label_graph, (80, 80)), (plot.average_precision, (80,))]
)
@pytest.mark.slow
def test_eighty_long_names_neither_overlap_nor_leave_the_figure(function, shape):
    figure = function(torch.rand(shape), [f"{'long name ' * 30}{k}" for k in range(80)])
    FigureCanvasAgg(figure).draw()
    for axes in figure.axes:
        boxes = [label.get_window_extent() for label in axes.get_yticklabels()]
        assert not any(first.overlaps(second) for first, second in pairwise(boxes))
        assert all(box.x0 >= 0 for box in boxes)
    texts = {label.get_text() for axes in figure.axes for label in axes.get_yticklabels()}
    assert len(texts) == 80


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": torch.rand(2, 8, 8, 3)}, "channels first"),
        ({"maps": torch.rand(1, 3, 2, 2)}, "slice the images and the maps alike"),
        ({"maps": torch.full((2, 3, 2, 2), torch.nan)}, "finite maps"),
        ({"scores": torch.rand(2, 4)}, "one score per map"),
        ({"class_names": NAMES[:2]}, "expected 3 class_names"),
        ({"classes": ["dgo"]}, "nearest is 'dog'"),
        ({"classes": "dog"}, "a list"),
        ({"classes": [3]}, "from 0 to 2"),
        ({"classes": torch.tensor([True, False, True])}, "multi-hot"),
        ({"classes": [0], "top_k": 2}, "either classes or top"),
        ({"mean": (0.5,)}, "both mean and std"),
        ({"mean": (0.5, 0.5), "std": (1,)}, "one value per channel"),
        ({"images": torch.rand(65, 3, 2, 2), "maps": torch.rand(65, 3, 1, 1)}, "at most 256"),
    ],
)
def test_bad_input_to_heatmaps_is_explained(change, message):
    arguments = {
        "images": torch.rand(2, 3, 8, 8),
        "maps": torch.rand(2, 3, 2, 2),
        "class_names": NAMES,
    }
    with pytest.raises(ValueError, match=message):
        plot.heatmaps(**arguments | change)


def test_bad_input_to_the_other_figures_is_explained():
    with pytest.raises(ValueError, match=r"adjacency\[0\]"):
        plot.label_graph(torch.rand(2, 3, 3))
    with pytest.raises(ValueError, match="square"):
        plot.label_graph(torch.rand(2, 3))
    with pytest.raises(ValueError, match="1 to 256 labels"):
        plot.label_graph(torch.zeros(1).expand(30000, 30000))
    with pytest.raises(ValueError, match="divide percentages"):
        plot.average_precision(torch.tensor([85.0]))
    with pytest.raises(TypeError, match="in class order"):
        plot.average_precision(torch.rand(3), set(NAMES))
    with pytest.raises(ValueError, match="tiles cannot be drawn"):
        plot.consistency(
            torch.rand(1, 3, 8, 8), torch.rand(1, 1, 2, 2), torch.rand(4, 1, 1, 1), Tile()
        )
    with pytest.raises(ValueError, match="part from 0 to 1"):
        plot.attention_views(torch.rand(1, 3, 8, 8), torch.rand(1, 2, 2, 2), part=2)


ERRORS = metrics.worst_errors(
    torch.tensor([[-1.0, -5, -5], [-5, -5, -5], [-5, -5, 3]]), torch.eye(3)[0].diag(), top_k=2
)


@pytest.mark.parametrize("form", ["tensor", "dataset", "PIL", "paths"])
def test_the_worst_errors_are_shown_on_their_photos(form, tmp_path):
    pixels = torch.randint(256, (3, 3, 6, 8), dtype=torch.uint8)
    pictures = [Image.fromarray(each.permute(1, 2, 0).numpy()) for each in pixels]
    paths = [tmp_path / "0.png", "never read.png", str(tmp_path / "2.png")]
    pictures[0].save(paths[0])
    turned = Image.Exif()
    turned[274] = 6  # to be shown a quarter turn clockwise
    pictures[2].rotate(90, expand=True).save(paths[2], exif=turned)
    photos = {
        "tensor": normalised(pixels / 255),
        "dataset": TensorDataset(normalised(pixels / 255), torch.arange(3)),
        "PIL": pictures,
        "paths": paths,
    }[form]
    figure = plot.worst_errors(photos, ERRORS, NAMES, **STATISTICS)
    assert titles(figure) == [
        "bus 0.95\nimage 2, labelled absent",
        "cat 0.27\nimage 0, labelled present",
    ]
    assert_close(torch.stack([photo(panel) for panel in figure.axes]), pixels[[2, 0]] / 255)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"photos": torch.rand(2, 3, 8, 8)}, "pass all that were scored"),
        ({"photos": torch.rand(3, 8, 8, 3)}, "channels first"),
        ({"photos": "photos/"}, "a list of photos"),
        ({"class_names": NAMES[:2]}, "a name for class 2"),
        ({"errors": torch.rand(3, 3)}, "from mlcls.metrics.worst_errors"),
        ({"errors": metrics.Errors(*torch.empty(4, 0))}, "at least one error"),
        (
            {"errors": metrics.worst_errors(-torch.ones(3, 99), torch.eye(3, 99), top_k=297)},
            "top_k",
        ),
    ],
)
def test_bad_input_to_worst_errors_is_explained(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        plot.worst_errors(**{"photos": torch.rand(3, 3, 8, 8), "errors": ERRORS} | change)


def test_a_missing_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "mlcls.plot._figure", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ModuleNotFoundError, match=r"mlcls\[plot\]"):
        plot.label_graph(torch.eye(2))


@pytest.mark.slow
def test_matplotlib_loads_late_and_a_notebook_gets_a_picture_without_pyplot():
    script = """
import sys, torch, mlcls.plot
assert "matplotlib" not in sys.modules
assert mlcls.plot.label_graph(torch.eye(2))._repr_png_()[1:4] == b"PNG"
assert "matplotlib.pyplot" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
