"""The text tower of an image-text model, which turns class names into vectors."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm.auto import tqdm

from mlcls._checks import checked_class_names
from mlcls._precision import autocast_off
from mlcls.text._wording import Prompts, Wording

if TYPE_CHECKING:
    from transformers import CLIPModel, SiglipModel

Encoder = str | os.PathLike[str] | nn.Module

_PREFIX, _FAMILIES = "transformers:", ("siglip", "clip")
_MANY = 100  # sentences, from which it pays to wake a GPU or to cast the weights
_REWORD = "with prompts={name: description}"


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
            which runs where it is, without dropout. Otherwise a long list is read on the GPU
            if there is one, and in bfloat16 where the hardware has it. It needs the extra
            `transformers`.
        prompts: Templates such as `"an aerial photo of {}."`, a dict from some of the names to
            the descriptions and synonyms that are read in their place, or a list of both. A name
            that starts with a negation needs a description, as do names that are read alike.
        **options: For the download: `revision`, `cache_dir`, `token` and the like.

    Returns:
        (K, D) on the CPU, each row of length 1: the `label_vectors` of `mladg` or `ml_gcn`.
    """
    names = checked_class_names(class_names, to_look_up=True)
    wording = Wording.parse(prompts, names)
    wording.refuse_negations(names)
    if wordless := [name for name in names if not wording.words_of(name)]:
        raise ValueError(
            f"expected prompts to describe {wordless[0]!r}, got None, which is for text_match only"
        )
    return torch.stack([*TextTower(encoder, **options).read(names, wording).values()])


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
            "expected a whole SigLIP, SigLIP 2 of a fixed resolution (not NaFlex) or CLIP of "
            f"transformers, such as '{_PREFIX}google/siglip2-base-patch16-224', but {what} has no "
            "text tower that can be used; without one, choose a head that learns from labels, "
            "such as 'lse_pool'"
        )


class TextTower:
    """An image-text model with its tokenizer, as `text_vectors` takes it."""

    def __init__(self, encoder: Encoder, **options: Any) -> None:
        options["trust_remote_code"] = False
        self._is_private = not isinstance(encoder, nn.Module)  # A caller's model stays as it is.
        if isinstance(encoder, nn.Module):
            check_text_tower(encoder)
            self.model = cast("SiglipModel | CLIPModel", encoder)
            self.name = str(encoder.name_or_path)
        else:
            self.name = os.fspath(encoder).removeprefix(_PREFIX)
            check_text_tower(_PREFIX + self.name, **options)
            with quiet_loading():
                self.model, report = _transformers().AutoModel.from_pretrained(
                    self.name, dtype=torch.float32, output_loading_info=True, **options
                )
            if missing := sorted(report["missing_keys"])[:5]:
                raise ValueError(f"expected a whole text tower, but {self.name} lacks {missing}")
            del self.model.vision_model
        if not self.name:
            raise ValueError(
                "expected a model that was loaded from beside its tokenizer; save both into one "
                "folder with save_pretrained, and pass that"
            )
        try:
            with quiet_loading():
                self.tokenizer = _transformers().AutoTokenizer.from_pretrained(self.name, **options)
        except (TypeError, ValueError) as error:  # which of them depends on sentencepiece
            raise ValueError(f"expected a tokenizer beside {self.name}: {error}") from error
        self.length = self.model.config.get_text_config().max_position_embeddings

    def read(
        self, names: Sequence[str], wording: Wording, beside: Sequence[str] = ()
    ) -> dict[str, Tensor]:
        """The vector of each name that has words. All are checked before any is embedded.

        The names `beside` have their vectors already, and no new name may read like one of them.
        """
        seen = {self._tokens(words): name for name in beside if (words := wording.words_of(name))}
        sentences = {}
        for name in names:
            if words := wording.words_of(name):
                sentences[name] = self._sentences(name, words, wording.templates)
                if (twin := seen.setdefault(self._tokens(words), name)) != name:
                    raise ValueError(
                        f"expected names that the text tower tells apart, but it reads {twin!r} "
                        f"and {name!r} alike; word one otherwise, {_REWORD}"
                    )
        if not sentences:
            return {}
        embeddings = self.embed([text for group in sentences.values() for text in group])
        groups = embeddings.split([len(group) for group in sentences.values()])
        means = torch.stack([rows.mean(dim=0) for rows in groups])
        return dict(zip(sentences, F.normalize(means, dim=1), strict=True))

    @torch.no_grad()
    def embed(self, texts: list[str]) -> Tensor:
        """(N, D) on the CPU, each row of length 1."""
        hurry = self._is_private and len(texts) >= _MANY
        if hurry and torch.cuda.is_available():
            nn.Module.cuda(self.model)
        weight = next(self.model.text_model.parameters())
        precision = autocast_off(weight)
        if hurry and _has_bfloat16(weight.device):
            precision = torch.autocast(weight.device.type, torch.bfloat16)
        # SigLIP was trained on padded text without a mask, and does much of its work in the
        # padding, so none of that can be left out.
        padding = "max_length" if self.model.config.model_type == "siglip" else "longest"
        padded = {"padding": padding, "padding_side": "right", "return_tensors": "pt"}
        rows, step = [], 256 if weight.is_cuda else 16
        with precision, _without_dropout(self.model):
            for start in tqdm(range(0, len(texts), step), "reading names", delay=3, leave=False):
                batch = texts[start : start + step]
                ids = self.tokenizer(batch, max_length=self.length, truncation=True, **padded)
                output = self.model.get_text_features(ids.input_ids.to(weight.device))
                rows.append(output.pooler_output.to("cpu", torch.float32))
        return F.normalize(torch.cat(rows), dim=1)

    def _tokens(self, words: list[str]) -> frozenset[tuple[int, ...]]:
        return frozenset(map(tuple, self.tokenizer(words, verbose=False).input_ids))

    def _sentences(self, name: str, phrases: list[str], templates: list[str]) -> list[str]:
        texts = [template.replace("{}", phrase) for phrase in phrases for template in templates]
        name, fix = name[:60], f"word it otherwise, {_REWORD}"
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


def _has_bfloat16(device: torch.device) -> bool:
    """In hardware, since emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


@contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def quiet_loading() -> Iterator[None]:
    """Without transformers' list of the other tower's weights, and its warning about two tokens
    that SigLIP never uses."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return not any(
            words in record.getMessage() for words in ("LOAD REPORT", "os_token_id must")
        )

    with ExitStack() as stack:
        for module in ("modeling_utils", "configuration_utils"):
            logger = logging.getLogger(f"transformers.{module}")
            logger.addFilter(is_wanted)
            stack.callback(logger.removeFilter, is_wanted)
        yield


def _transformers() -> ModuleType:
    try:
        import transformers
    except ModuleNotFoundError as error:
        message = (
            'a text tower needs transformers; install that extra: pip install ".[transformers]"'
        )
        raise ModuleNotFoundError(message, name=error.name) from error
    return transformers
