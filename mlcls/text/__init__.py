"""All that is known about image-text models: the wording of names, and both towers."""

from mlcls.text._patches import in_text_space
from mlcls.text._wording import Prompts, Wording
from mlcls.text.tower import (
    Encoder,
    TextTower,
    check_text_tower,
    has_text_tower,
    quiet_loading,
    text_vectors,
)

__all__ = [
    "Encoder",
    "Prompts",
    "TextTower",
    "Wording",
    "check_text_tower",
    "has_text_tower",
    "in_text_space",
    "quiet_loading",
    "text_vectors",
]
