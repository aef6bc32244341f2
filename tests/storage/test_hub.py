"""From a model to the Hub, which is a mock here."""

import re
from pathlib import Path
from unittest import mock

import huggingface_hub
import torch

from mlcls import Classifier
from mlcls.metrics import multilabel_metrics
from tests.model.saves import tiny


def test_push_to_hub_uploads_a_loadable_model_and_a_card_of_plain_text(monkeypatch):
    model = tiny()
    model.class_names = ["a|b", "<img src=x>", "```\n# big", "---", "猫"]
    model.thresholds = torch.arange(5.0)
    report, uploaded = multilabel_metrics(torch.eye(5) - 0.5, torch.eye(5)), {}
    hub = mock.create_autospec(huggingface_hub.HfApi)
    hub.return_value.create_repo.return_value.repo_id = "lab/pets"

    def upload(*, repo_id, folder_path, commit_message):
        uploaded["card"] = Path(folder_path, "README.md").read_text("utf-8")
        uploaded["model"] = Classifier.from_pretrained(folder_path)
        return mock.Mock(commit_url=f"{repo_id}/commit/1")

    hub.return_value.upload_folder.side_effect = upload
    monkeypatch.setattr(huggingface_hub, "HfApi", hub)
    assert model.push_to_hub("pets", metrics=report) == "lab/pets/commit/1"
    hub.return_value.create_repo.assert_called_once_with("pets", private=True, exist_ok=True)
    assert uploaded["model"].class_names == model.class_names
    card = huggingface_hub.ModelCard(uploaded["card"])
    assert card.data.library_name == "mlcls"
    for fact in [
        '"lab/pets"',
        "[3, 32, 64]",
        '100.0  "mAP"',
        '"猫"  above a logit of 4',
        "<img src=x>",
    ]:
        assert fact in card.text
    markup = re.sub(r"^```\w+\n.*?^```$", "", card.text, flags=re.S | re.M)
    assert not re.search(r"img|big|a\|b|```", markup)
    model.push_to_hub("pets", private=False)
    hub.return_value.create_repo.assert_called_with("pets", private=False, exist_ok=True)
