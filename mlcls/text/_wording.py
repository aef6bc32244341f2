"""From class names and `prompts` to the words that a text tower reads."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mlcls._checks import check_choice, nfc

Descriptions = Mapping[str, str | Sequence[str] | None]
Prompts = str | Descriptions | Sequence[str | Descriptions] | None

TEMPLATES = ("a photo of a {}.", "{}", "there is a {} in the scene.", "a photo that contains {}.")

# An underscore, a hyphen outside a range such as 18-60, or the seam of ShortSleeve.
_JOINT = re.compile(r"_|(?<!\d)-|-(?!\d)|(?<=[a-z]{2})(?=[A-Z])")
_NEGATION = re.compile(r"[\s_-]*(?i:no|non|none|not|without)(?:$|[\s_-]|(?<=[a-z])[A-Z])")


class Wording(NamedTuple):
    """What `prompts` says. A description of None leaves its class without words."""

    templates: list[str]
    descriptions: dict[str, list[str] | None]

    @classmethod
    def parse(
        cls, prompts: Prompts, names: Sequence[str], default: Sequence[str] = TEMPLATES
    ) -> "Wording":
        listed = prompts if isinstance(prompts, list | tuple) else [prompts]
        dicts = [item for item in listed if isinstance(item, Mapping)]
        others = [item for item in listed if not isinstance(item, Mapping)]
        has_templates = prompts is not None and (others or not dicts)
        templates = _texts(others, "prompts") if has_templates else default
        if fixed := [template for template in templates if "{}" not in template]:
            raise ValueError(
                f"expected each template to have {{}} where the name goes, got {fixed[0]!r}; to "
                "describe a class, pass prompts={name: description}"
            )
        known, descriptions = dict.fromkeys(names), dict[str, list[str] | None]()
        for key, given in (item for described in dicts for item in described.items()):
            check_choice("each key of prompts", name := nfc(str(key)), known)
            texts = None if given is None else _texts(given, f"the prompts of {name!r}")
            if any("{}" in text for text in texts or ()):
                raise ValueError(f"expected descriptions of {name!r} without {{}}, got {given!r}")
            descriptions[name] = texts
        return cls([template.lower() for template in templates], descriptions)

    def words_of(self, name: str) -> list[str]:
        """What is put into the templates for this class."""
        texts = self.descriptions.get(name, [name]) or []
        return [" ".join(_JOINT.sub(" ", text).lower().split()) for text in texts]

    def refuse_negations(self, names: Sequence[str]) -> None:
        if negated := [n for n in names if n not in self.descriptions and _NEGATION.match(n)]:
            name = negated[0]
            raise ValueError(
                f"expected names that say what an image shows, got {negated[:5]}: a text tower "
                "finds the very thing that a name denies. Say what is there instead, with "
                f"prompts={{{name!r}: description}}, or let text_match learn the class from labels "
                f"alone, with prompts={{{name!r}: None}}"
            )


def _texts(given: object, what: str) -> list[str]:
    texts = list(given) if isinstance(given, list | tuple) else [given]
    if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
        raise ValueError(f"expected {what} to be a text or a list of texts, got {given!r}")
    return [nfc(str(text)) for text in texts]
