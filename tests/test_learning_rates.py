"""The manual and the examples give the learning rates of `examples.recipes.learning_rates`."""

import re
import runpy
from pathlib import Path

import pytest

from examples.recipes.learning_rates import (
    DINOV2,
    FINE_GRAINED,
    FINE_GRAINED_BACKBONE,
    MULTI_LABEL,
    RESNET,
    multi_label_learning_rate,
)

ROOT = Path(__file__).parents[1]
BACKBONES = {"DINOv2-small": DINOV2, "ResNet-18": RESNET}
PAPERS = {
    "add-gcn": MULTI_LABEL["add_gcn"][RESNET],
    "attention-consistency": MULTI_LABEL["avg_pool"][RESNET],
    "cadm": MULTI_LABEL["cadm"][RESNET],
    "interventional": FINE_GRAINED["interventional"],
    "mladg": MULTI_LABEL["mladg"][RESNET],
}


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text(encoding="utf-8")


def first_table(name, heading):
    """The rows of the first table under a heading, each from column to cell."""
    table = re.search(r"(^\|.*\n)+", page(name).split(f"# {heading}\n")[1], re.M)[0]
    titles, _, *rows = (line.strip("| ").split(" | ") for line in table.splitlines())
    return [dict(zip(titles, row, strict=False)) for row in rows]


def head_in(cell):
    return re.search(r"`(\w+)`|$", cell)[1]


@pytest.mark.parametrize(("title", "backbone"), BACKBONES.items())
def test_the_study_found_them(title, backbone):
    rows = first_table("accuracy", title)
    found = {head_in(row["Method"]): float(row["Learning rate"]) for row in rows}
    found.pop(None, None)  # the probe, which is no head
    assert found == {head: rates[backbone] for head, rates in MULTI_LABEL.items()}


def test_the_fine_grained_study_found_them():
    found = re.search(
        r"chose a learning rate of (\S+)\s+for `avg_pool`, and of (\S+)",
        page("methods/interventional"),
    )
    assert [*map(float, found.groups())] == [
        FINE_GRAINED["avg_pool"],
        FINE_GRAINED["interventional"],
    ]


def test_the_baselines_page_gives_them():
    for row in first_table("methods/baselines", "Baselines"):
        given = {backbone: float(row[title]) for title, backbone in BACKBONES.items()}
        assert given == MULTI_LABEL[head_in(row["Head"])]


def test_the_advice_gives_them():
    for row in first_table("choosing", "Choosing"):
        head, backbone = head_in(row["Head"]), BACKBONES[row["Backbone"].split(",")[0]]
        measured = (
            FINE_GRAINED[head] if "CrossEntropy" in row["Loss"] else MULTI_LABEL[head][backbone]
        )
        assert float(row["Learning rate"]) == measured, row


@pytest.mark.parametrize(("paper", "measured"), PAPERS.items())
def test_a_papers_page_and_script_use_them(paper, measured):
    assert float(re.search(r"param_groups\(([\de.-]+)", page(f"methods/{paper}"))[1]) == measured
    script = runpy.run_path(ROOT / "examples" / f"{paper.replace('-', '_')}.py")
    assert script["LEARNING_RATE"] == measured
    if paper == "interventional":
        assert script["BACKBONE_LEARNING_RATE"] == FINE_GRAINED_BACKBONE


def test_the_ddp_script_uses_them():
    script = runpy.run_path(ROOT / "examples" / "ddp.py")
    assert script["LEARNING_RATE"] == MULTI_LABEL["lse_pool"][RESNET]


@pytest.mark.parametrize(
    ("backbone", "nearest"), [("vit_base_patch16_224", DINOV2), ("convnext_tiny", RESNET)]
)
def test_another_backbone_takes_the_nearer_one(backbone, nearest):
    assert multi_label_learning_rate("max_pool", backbone) == MULTI_LABEL["max_pool"][nearest]
