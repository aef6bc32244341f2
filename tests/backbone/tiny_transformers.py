"""A tiny random model of each family of transformers that can be a backbone."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

VIT = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
VIT |= {"image_size": 32, "patch_size": 8}
MLP = {"intermediate_size": 24}
CNN = {"hidden_sizes": [8, 12, 16], "depths": [1, 2, 1]}
# The class, its config, and how many tokens come before the patches.
FAMILIES = {
    "dinov2": ("Dinov2Model", VIT, 1),
    "registers": ("Dinov2WithRegistersModel", VIT | {"num_register_tokens": 4}, 5),
    "dinov3": ("DINOv3ViTModel", VIT | MLP | {"num_register_tokens": 2}, 3),
    "vit": ("ViTModel", VIT | MLP, 1),
    "clip": ("CLIPVisionModel", VIT | MLP, 1),
    "siglip": ("SiglipVisionModel", VIT | MLP, 0),
    "resnet": ("ResNetModel", CNN | {"embedding_size": 8, "layer_type": "basic"}, None),
    "convnext": ("ConvNextModel", CNN | {"num_stages": 3, "layer_scale_init_value": 1.0}, None),
}


def tiny_model(family, cls=None):
    own_class, options, _ = FAMILIES[family]
    config = getattr(transformers, own_class).config_class(**options)
    model = getattr(transformers, cls or own_class)(config).eval()
    with torch.no_grad():  # New norms are identities, and would hide their own absence.
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model
