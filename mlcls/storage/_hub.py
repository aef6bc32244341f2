"""Models on the Hugging Face Hub: fetching one, and publishing one with its card."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

from mlcls.storage import _folder
from mlcls.storage._formats import Saved, write
from mlcls.storage._values import Json


def download(dir_or_hub_id: str | os.PathLike[str], **hub_options: Any) -> Path:
    """The folder itself or, for a string that is no path here, a download from the Hub."""
    if not isinstance(dir_or_hub_id, str) or os.path.exists(dir_or_hub_id):
        return Path(dir_or_hub_id)
    files = [_folder.CONFIG, _folder.WEIGHTS]
    try:
        return Path(
            huggingface_hub.snapshot_download(dir_or_hub_id, allow_patterns=files, **hub_options)
        )
    except GatedRepoError as error:
        raise FileNotFoundError(
            f"the Hub repository {dir_or_hub_id!r} is gated; ask for access on its page, then log "
            "in with `hf auth login` or pass token="
        ) from error
    except (HFValidationError, RepositoryNotFoundError, FileNotFoundError) as error:
        raise FileNotFoundError(
            f"expected a folder or a Hub repository, but found neither at {dir_or_hub_id!r}: "
            f"{error}"
        ) from error


def upload(
    saved: Saved,
    repo_id: str,
    metrics: Mapping[str, float] | None,
    private: bool,
    token: str | bool | None,
    commit_message: str,
) -> str:
    hub = huggingface_hub.HfApi(token=token)
    scores = [
        f"{100 * float(value):6.1f}  {_quoted(key)}" for key, value in (metrics or {}).items()
    ]
    with TemporaryDirectory() as folder:
        write(Path(folder), saved)
        repo_id = hub.create_repo(repo_id, private=private, exist_ok=True).repo_id
        Path(folder, "README.md").write_text(_card(saved.config, repo_id, scores), "utf-8")
        return hub.upload_folder(
            repo_id=repo_id, folder_path=folder, commit_message=commit_message
        ).commit_url


def _card(config: Json, repo_id: str, scores: list[str]) -> str:
    kind = "single-label" if config["single_label"] else "multi-label"
    tags = huggingface_hub.ModelCardData(
        library_name="mlcls", pipeline_tag="image-classification", tags=[kind]
    )
    parts = {part: config[part]["name"] for part in ("backbone", "head")}
    to_fill = "".join(f", {part}=..." for part, name in parts.items() if name is None)
    usage = [
        "import mlcls",
        "",
        f"model = mlcls.Classifier.from_pretrained({json.dumps(repo_id)}{to_fill})",
        'print(model.predict(["photo.jpg"])[0])',
    ]
    names = config["class_names"] or map(str, range(config["head"].get("num_classes", 0)))
    classes = [f"{index:5}  {_quoted(name)}" for index, name in enumerate(names)]
    if config["thresholds"] is not None and len(config["thresholds"]) == len(classes):
        thresholds = zip(classes, config["thresholds"].tolist(), strict=True)
        classes = [f"{line}  above a logit of {value:.4g}" for line, value in thresholds]
    sections = {
        "Model": [
            f"{part}: {_quoted(name or config[part]['class'])}" for part, name in parts.items()
        ],
        "Preprocessing": [
            f"{key}: {value}" for key, value in (config["preprocessing"] or {}).items()
        ],
        "Metrics, in percent": scores,
        "Classes": classes,
    }
    blocks = [f"---\n{tags.to_yaml()}\n---", f"# A {kind} image classifier", _code(usage, "python")]
    blocks += [
        f"## {title}\n\n{_code(lines, 'text')}" for title, lines in sections.items() if lines
    ]
    return "\n\n".join(blocks) + "\n"


def _code(lines: list[str], language: str) -> str:
    """Inside a fence nothing is markup, and no line starts with a user's text to close it."""
    return "\n".join([f"```{language}", *lines, "```"])


def _quoted(text: object) -> str:
    return json.dumps(str(text), ensure_ascii=False)
