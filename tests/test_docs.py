"""The code in the README and the manual runs. Each page is one program."""

import re
import textwrap
from pathlib import Path

import pytest
import timm
from PIL import Image

from mlcls.heads import registry

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.S | re.M)
SIGLIP = "google/siglip2-base-patch16-224"
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    if "```python" in page.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_page_runs(page, tmp_path, monkeypatch):
    create_model = timm.create_model

    def without_download(*arguments, pretrained=False, **options):
        return create_model(*arguments, **options)

    monkeypatch.setattr(timm, "create_model", without_download)
    monkeypatch.setattr(registry, "_HEADS", dict(registry._HEADS))
    monkeypatch.chdir(tmp_path)
    if page.name == "README.md":  # Its reader brings an image.
        Image.new("RGB", (40, 30)).save("image.jpg")
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    if SIGLIP in text:  # A folder of that name comes before the Hub.
        from tests.backbone.tiny_towers import save_tiny_towers

        save_tiny_towers(tmp_path / SIGLIP)
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == text.count("```python")
    for block in blocks:
        # The blank lines make a traceback name the line of the page.
        code = "\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2])
        exec(compile(code, page, "exec"), namespace)
