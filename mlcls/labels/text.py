"""Label vectors from the text tower of an image-text model."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm.auto import tqdm

from mlcls._checks import check_choice, checked_class_names
from mlcls._logs import no_token_warnings
from mlcls._precision import autocast_off

Encoder = str | os.PathLike[str] | nn.Module
Prompts = str | Sequence[str] | Mapping[str, str | Sequence[str]] | None

TEMPLATES = ("a photo of a {}.", "{}", "there is a {} in the scene.", "a photo that contains {}.")

# An underscore, a hyphen outside a range such as 18-60, or the seam of ShortSleeve.
_JOINT = re.compile(r"_|(?<!\d)-|-(?!\d)|(?<=[a-z]{2})(?=[A-Z])")
_PREFIX, _FAMILIES = "transformers:", ("siglip", "clip")
_BATCH = 16


def text_vectors(
    class_names: Iterable[str],
    encoder: Encoder,
    *,
    prompts: Prompts = None,
    **options: Any,
) -> Tensor:
    """A vector for each name from the text tower of SigLIP, SigLIP 2 or CLIP.

    A name is read as lower-case words, so `traffic_light` and `TrafficLight` are the same, and is
    put into each template. Its vector is the mean direction of those sentences' embeddings.

    Args:
        class_names: The names, in class order.
        encoder: `"transformers:owner/name"`, a folder, or a loaded `SiglipModel` or `CLIPModel`,
            which runs where it is. It needs the extra `transformers`.
        prompts: Templates such as `"an aerial photo of {}."`, or a dict from some of the names to
            the descriptions and synonyms that are read in their place.
        **options: For the download: `revision`, `cache_dir`, `token` and the like.

    Returns:
        (K, D) on the CPU, each row of length 1: the `label_vectors` of `mladg` or `ml_gcn`.
    """
    phrases = phrases_for(checked_class_names(class_names, to_look_up=True), prompts)
    templates = templates_in(prompts)
    return TextTower(encoder, **options).vectors(phrases, templates)


def templates_in(prompts: Prompts, default: Sequence[str] = TEMPLATES) -> list[str]:
    if prompts is None or isinstance(prompts, Mapping):
        return list(default)
    templates = _texts(prompts, "prompts")
    if fixed := [template for template in templates if "{}" not in template]:
        raise ValueError(
            f"expected each template to have {{}} where the name goes, got {fixed[0]!r}; to "
            "describe a class, pass prompts={name: description}"
        )
    return [template.lower() for template in templates]


def phrases_for(names: Sequence[str], prompts: Prompts) -> dict[str, list[str]]:
    """For each name, the words that are put into the templates."""
    texts = {name: [name] for name in names}
    for name, given in prompts.items() if isinstance(prompts, Mapping) else ():
        check_choice("each key of prompts", name, texts)
        texts[name] = _texts(given, f"the prompts of {name!r}")
        if any("{}" in text for text in texts[name]):
            raise ValueError(f"expected descriptions of {name!r} without {{}}, got {given!r}")
    return {n: [" ".join(_JOINT.sub(" ", t).lower().split()) for t in texts[n]] for n in names}


def _texts(given: str | Sequence[str], what: str) -> list[str]:
    texts = list(given) if isinstance(given, list | tuple) else [given]
    if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
        raise ValueError(f"expected {what} to be a text or a list of texts, got {given!r}")
    return list(map(str, texts))


def has_text_tower(encoder: Encoder, **options: Any) -> bool:
    """Whether `text_vectors` and `text_match` can use this model. Only its config is fetched."""
    if isinstance(encoder, nn.Module):
        kind = getattr(getattr(encoder, "config", None), "model_type", None)
        return kind in _FAMILIES and hasattr(encoder, "text_model")
    if not (name := os.fspath(encoder)).startswith(_PREFIX):
        return False
    read = _transformers().PreTrainedConfig.get_config_dict
    return read(name.removeprefix(_PREFIX), **options)[0].get("model_type") in _FAMILIES


def check_text_tower(encoder: Encoder, **options: Any) -> None:
    if not has_text_tower(encoder, **options):
        what = type(encoder).__name__ if isinstance(encoder, nn.Module) else encoder
        raise ValueError(
            "expected a whole SigLIP, SigLIP 2 or CLIP of transformers, such as "
            f"'{_PREFIX}google/siglip2-base-patch16-224', but {what} has no text tower that "
            "can be used; without one, choose a head that learns from labels, such as 'lse_pool'"
        )


class TextTower:
    """An image-text model with its tokenizer, as `text_vectors` takes it."""

    def __init__(self, encoder: Encoder, **options: Any) -> None:
        options["trust_remote_code"] = False
        self.model: Any = encoder
        if isinstance(encoder, nn.Module):
            check_text_tower(encoder)
            self.name = str(encoder.name_or_path)
        else:
            self.name = os.fspath(encoder).removeprefix(_PREFIX)
            check_text_tower(_PREFIX + self.name, **options)
            with no_token_warnings():
                self.model, report = _transformers().AutoModel.from_pretrained(
                    self.name, dtype=torch.float32, output_loading_info=True, **options
                )
            if missing := sorted(report["missing_keys"])[:5]:
                raise ValueError(f"expected a whole text tower, but {self.name} lacks {missing}")
        if not self.name:
            raise ValueError(
                "expected a model that was loaded from beside its tokenizer; save both into one "
                "folder with save_pretrained, and pass that"
            )
        try:
            with no_token_warnings():
                self.tokenizer = _transformers().AutoTokenizer.from_pretrained(self.name, **options)
        except ValueError as error:
            raise ValueError(f"expected a tokenizer beside {self.name}: {error}") from error
        self.length = self.model.config.text_config.max_position_embeddings

    def vectors(self, phrases: Mapping[str, list[str]], templates: list[str]) -> Tensor:
        """(K, D). Every name is checked before any is embedded."""
        groups = [self._sentences(name, some, templates) for name, some in phrases.items()]
        embeddings = self.embed([text for group in groups for text in group])
        means = [rows.mean(dim=0) for rows in embeddings.split([len(group) for group in groups])]
        return F.normalize(torch.stack(means), dim=1)

    @torch.no_grad()
    def embed(self, texts: list[str]) -> Tensor:
        """(N, D) on the CPU, each row of length 1."""
        # SigLIP was trained on padded text without a mask, and reads its last position.
        padding = "max_length" if self.model.config.model_type == "siglip" else "longest"
        padded = {"padding": padding, "padding_side": "right", "return_tensors": "pt"}
        rows = []
        for start in tqdm(range(0, len(texts), _BATCH), "reading names", delay=3, leave=False):
            batch = texts[start : start + _BATCH]
            ids = self.tokenizer(batch, max_length=self.length, truncation=True, **padded).input_ids
            with autocast_off(weight := next(self.model.text_model.parameters())):
                rows.append(self.model.get_text_features(ids.to(weight.device)).pooler_output)
        return F.normalize(torch.cat(rows).float().cpu(), dim=1)

    def _sentences(self, name: str, phrases: list[str], templates: list[str]) -> list[str]:
        texts = [template.replace("{}", phrase) for phrase in phrases for template in templates]
        name, fix = name[:60], "word it otherwise, with prompts={name: description}"
        if (length := max(map(len, self.tokenizer(texts, verbose=False).input_ids))) > self.length:
            raise ValueError(
                f"expected at most {self.length} tokens with the template, but {name!r} is too "
                f"long for the text tower, at {length}; {fix}"
            )
        ids = self.tokenizer(phrases, verbose=False).input_ids
        if not all(map(str.strip, self.tokenizer.batch_decode(ids, skip_special_tokens=True))):
            raise ValueError(
                f"expected words that the tokenizer of {self.name} knows, got {name!r}; {fix}"
            )
        return texts


def _transformers() -> ModuleType:
    try:
        import transformers
    except ModuleNotFoundError as error:
        message = (
            'a text tower needs transformers; install that extra: pip install ".[transformers]"'
        )
        raise ModuleNotFoundError(message, name=error.name) from error
    return transformers
