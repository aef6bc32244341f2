"""Tiny random image-text checkpoints, with a tokenizer and an image processor."""

import json
import string

import torch

from tests.backbone.tiny_transformers import MLP, VIT, transformers

LENGTH = 64


def save_tiny_towers(folder, family="siglip", seed=0):
    """Write a `"siglip"` or a `"clip"` for 32×32 images, and return its name for `create_model`."""
    from tokenizers import Tokenizer, models, processors

    tokens = ["<pad>", "<unk>", "<unused>", "<eos>", *string.printable]
    letters = Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, [], unk_token="<unk>"))
    letters.post_processor = processors.TemplateProcessing("$A <eos>", None, [("<eos>", 3)])
    special = {f"{kind}_token": f"<{kind}>" for kind in ("pad", "unk", "eos")}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letters, **special)

    text = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, **MLP}
    text |= {"vocab_size": len(tokens), "max_position_embeddings": LENGTH}
    text |= {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": 3}
    cls = transformers.SiglipModel if family == "siglip" else transformers.CLIPModel
    extra = {} if family == "siglip" else {"projection_dim": 12}
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = cls(cls.config_class(text_config=text, vision_config=VIT | MLP, **extra))
        for parameter in model.parameters():  # New norms are identities.
            parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    processor = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "size": 32}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return f"transformers:{folder}"
