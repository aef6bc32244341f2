"""A model predicts at the stated size or the checkpoint's, and asks if it trained at another."""

import warnings
from copy import deepcopy

import pytest
import torch
import torch.distributed as dist
from timm.utils import ModelEmaV2, ModelEmaV3
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from mlcls import Classifier, create_head, create_model
from mlcls.backbone._sizes import new_note, other_size

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
OWN = 160


def new_model(name="test_resnet", **options):
    return create_model(name, num_classes=2, pretrained=False, **options)


@pytest.fixture
def model():
    return new_model()


def images(height, width=None):
    return torch.randn(2, 3, height, width or height)


def size_of_prediction(model, photos):
    seen = []
    with model.backbone.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[2:])):
        model.predict(photos[:1], progress=False)
    return seen[-1]


def assert_asks(model, photos, words=""):
    with pytest.raises(ValueError, match=f"img_size.*{words}"):
        model.predict(photos[:1], progress=False)


def with_backbone_in_eval(model):
    model.backbone.eval()
    return model


def with_backbone_frozen(model):
    model.backbone.freeze()
    return model


TRAINERS = {
    "plain": lambda model: model,
    "backbone in eval": with_backbone_in_eval,
    "backbone frozen": with_backbone_frozen,
    "backbone alone": lambda model: model.backbone,
    "compiled": lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
}


@pytest.mark.parametrize("how", TRAINERS)
def test_only_the_last_training_pass_counts(how, model, photos):
    torch.compiler.reset()
    train = TRAINERS[how](model)
    train(images(96, 64))
    assert model.backbone.input_size == (3, OWN, OWN)
    assert_asks(model, photos, r"\(96, 64\)")
    train(images(OWN))  # Compiled, this pass has dynamic sides.
    assert size_of_prediction(model, photos) == (OWN, OWN)
    train(images(128, 32))
    assert_asks(model, photos, r"\(128, 32\)")


def test_evaluating_changes_nothing(model, photos):
    model.eval()(images(32))
    model.backbone(images(64))
    model.train().locate(photos[:1], progress=False)
    assert size_of_prediction(model, photos) == (OWN, OWN)


def test_the_question_outlasts_a_save_until_it_is_answered(model, photos, tmp_path):
    model(images(96))
    model.save_pretrained(tmp_path / "model")
    for each in (model, Classifier.from_pretrained(tmp_path / "model")):
        for use in (
            each.predict,
            each.predict_logits,
            each.encode,
            lambda _, m=each: m.transform(),
        ):
            with pytest.raises(ValueError, match=r"img_size.*\(96, 96\).*input_size"):
                use(photos)
        assert each.transform(lambda image: image)(photos[0]).shape == (3, OWN, OWN)
        each.backbone.input_size = (3, 64, 64)
        assert size_of_prediction(each, photos) == (64, 64)
    stated = Classifier.from_pretrained(tmp_path / "model", img_size=OWN)
    assert size_of_prediction(stated, photos) == (OWN, OWN)


def swa(model, **options):
    average = AveragedModel(model, **options)
    return average.module, average.update_parameters


def timm_ema(cls, **options):
    return lambda model: ((average := cls(model, decay=0.9999, **options)).module, average.update)


AVERAGES = {
    "SWA": swa,
    "SWA with buffers": lambda model: swa(model, use_buffers=True),
    "EMA with buffers": lambda model: swa(
        model, use_buffers=True, multi_avg_fn=get_ema_multi_avg_fn(0.9999)
    ),
    "ModelEmaV2": timm_ema(ModelEmaV2),
    "ModelEmaV3": timm_ema(ModelEmaV3),
    "ModelEmaV3 without buffers": timm_ema(ModelEmaV3, exclude_buffers=True),
}


@pytest.mark.parametrize("how", AVERAGES)
@pytest.mark.parametrize("sides", [[OWN] * 4, [OWN, OWN + 1], [OWN - 32, OWN + 32]], ids=str)
def test_an_average_and_its_state_dict_ask_unless_all_passes_were_right(how, sides, model, photos):
    average, update = AVERAGES[how](model)
    for side in sides:
        model(images(side))
        update(model)
    (loaded := new_model()).load_state_dict(average.state_dict())
    for each in average, loaded:
        if set(sides) == {OWN}:
            assert size_of_prediction(each, photos) == (OWN, OWN)
        else:
            assert_asks(each, photos)


def test_a_long_average_of_the_right_size_stays_right():
    own, blend = (1024, 448), get_ema_multi_avg_fn(0.9999)
    average, note = [new_note(own)], [new_note(own)]
    for _ in range(20_000):
        blend(average, note, None)
    assert other_size(average[0], own) is None


def test_a_state_dict_carries_the_size_that_another_model_stated(model, photos):
    (stated := new_model(img_size=64))(images(64))
    model.load_state_dict(stated.state_dict())
    assert_asks(model, photos, r"\(64, 64\)")
    model.load_state_dict({"head.bias": torch.zeros(2)}, strict=False)
    assert_asks(create_model(model.backbone, "max_pool", num_classes=3), photos)
    without_note = {key: t for key, t in model.state_dict().items() if "training_size" not in key}
    model.load_state_dict(without_note)
    assert size_of_prediction(model, photos) == (OWN, OWN)


@pytest.mark.parametrize("stated", [None, 32])
def test_a_stated_size_outlasts_training_after_a_save(stated, photos, tmp_path):
    new_model(img_size=stated).save_pretrained(tmp_path / "model")
    loaded = Classifier.from_pretrained(tmp_path / "model")
    assert size_of_prediction(loaded, photos) == (stated or OWN,) * 2
    loaded.train()(images(64))
    if stated:
        assert size_of_prediction(loaded, photos) == (stated, stated)
    else:
        assert_asks(loaded, photos)


def test_two_passes_before_one_backward_in_ddp():
    model = new_model("test_vit")
    reference, batches = deepcopy(model), (images(32), images(64))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(model)
        for each in wrapped, reference:
            sum(each(batch).logits.sum() for batch in batches).backward()
    finally:
        dist.destroy_process_group()
    assert not wrapped.will_sync_module_buffers()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, reference)))


@pytest.mark.cuda
def test_a_replayed_cuda_graph_notes_its_size():
    warnings.simplefilter("ignore")  # Inductor gives advice, and this module's mark beats a test's.
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    model = new_model().cuda()
    step = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    for side in (64, 64, 64, 64, OWN, 96):
        step(images(side).cuda()).logits.sum().backward()
        model.zero_grad()
        assert other_size(model.backbone.training_size, (OWN, OWN)) == (
            None if side == OWN else (side, side)
        )
        model.backbone.training_size.zero_()
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_gradients_of_each_image_by_torch_func():
    model, batch = new_model("test_vit"), images(32)
    weights = dict(model.named_parameters())

    def loss(weights, image):
        return torch.func.functional_call(model, weights, image[None]).logits.sum()

    each = torch.func.grad(loss)(weights, batch[0])
    model(batch[:1]).logits.sum().backward()
    torch.testing.assert_close(each, {name: p.grad for name, p in weights.items()})


def test_a_size_past_the_limit_is_refused_at_once_and_never_fails_a_save(model, photos, tmp_path):
    with pytest.raises(ValueError, match="limit of 8,192"):
        new_model(img_size=9000)
    model(images(8, 9000))
    model.save_pretrained(tmp_path / "model")
    assert_asks(Classifier.from_pretrained(tmp_path / "model"), photos)


def test_the_backbones_attributes_are_views_of_one_value(model):
    backbone, before = model.backbone, model.transform()
    backbone.resizing["crop_pct"] = 0.5
    backbone.resizing.update(crop_mode="center")
    backbone.mean = [0.1, 0.2, 0.3]
    now = backbone.preprocessing
    assert (now.crop_pct, now.crop_mode, now.mean) == (0.5, "center", (0.1, 0.2, 0.3))
    assert tuple(before.transforms[-1].mean) != now.mean
    for name, wrong in [("std", (1, 0, 1)), ("input_size", (8, 8)), ("resizing", {"crop": 1})]:
        with pytest.raises((TypeError, ValueError), match=name if name != "resizing" else "crop"):
            setattr(backbone, name, wrong)
    assert backbone.preprocessing == now


def test_a_module_around_a_backbone_states_its_own_preprocessing(model, photos, tmp_path):
    joined = Classifier(nn.Sequential(model.backbone), create_head("avg_pool", 96, 2))
    with pytest.raises(ValueError, match="set its input_size"):
        joined.predict(photos)
    joined.backbone.input_size, joined.backbone.mean, joined.backbone.std = (3, 32, 32), [0], [1]
    joined.save_pretrained(tmp_path / "model")
    loaded = Classifier.from_pretrained(tmp_path / "model", backbone=nn.Sequential(model.backbone))
    assert loaded.transform()(photos[0]).equal(joined.transform()(photos[0]))
