"""A user's head: registering it, and `check_head` on one that breaks each promise in turn."""

import random
from collections import namedtuple
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import mlcls
from mlcls import Classifier, create_head, create_model, list_heads, register_head, testing
from mlcls.heads import AvgPoolHead, MLADGHead, registry, select_classes
from tests.model.saves import config_of, disturbed, round_trip

Output = namedtuple("Output", "logits maps")


@pytest.fixture(autouse=True)
def own_registry():
    with mock.patch.dict(registry._HEADS):
        yield


class Sound(nn.Module):
    def __init__(self, in_channels, num_classes, *, width=None, offsets=None):
        super().__init__()
        self.width = width or 7
        self.mix = nn.Linear(in_channels, self.width)
        self.score = nn.Conv2d(self.width, num_classes, 1)
        given = torch.zeros(num_classes) if offsets is None else torch.as_tensor(offsets).float()
        self.register_buffer("offsets", given)

    def forward(self, features):
        maps = self.score(self.mix(features.movedim(1, -1)).movedim(-1, 1))
        return Output(maps.mean((2, 3)) + self.offsets, maps)


def registered(name="mine", **declared):
    return register_head(name, **declared)(type("Mine", (Sound,), {}))


def test_a_registered_head_is_built_saved_and_transferred(tmp_path):
    cls = registered(per_class=["offsets"])
    assert list_heads()[-1] == "mine"
    assert type(create_head("mine", 4, 2)) is cls
    testing.check_head("mine", offsets=[1, 2, 3, 4, 5])
    model = create_model("test_resnet", "mine", num_classes=2, img_size=32, offsets=[1, 2])
    round_trip(disturbed(model), tmp_path)
    assert config_of(tmp_path)["head"]["options"]["width"] == 7
    with pytest.warns(UserWarning, match="left out the saved offsets"):
        moved = Classifier.from_pretrained(tmp_path, num_classes=3)
    assert moved.head.offsets.tolist() == [0, 0, 0]
    assert_close(moved.head.mix.state_dict(), model.head.mix.state_dict())
    del registry._HEADS["mine"]
    with pytest.raises(ValueError, match="'mine', which is not registered; import the code"):
        Classifier.from_pretrained(tmp_path)


def test_a_head_reorders_its_classes_once_it_declares_their_axes():
    undeclared = registered("undeclared")(4, 2)
    with pytest.raises(ValueError, match="undeclared declares no class_axes"):
        select_classes(undeclared, [1, 0])
    assert select_classes(undeclared, [0, 1], offsets=[3, 4]).offsets.tolist() == [3, 4]
    with pytest.raises(ValueError, match=r"each axis of 'score\.bias'"):
        select_classes(registered(class_axes={"score.weight": 0, "offsets": 0})(4, 2), [1])

    axes = {"score.weight": 0, "score.bias": 0, "offsets": 0}
    head = registered("declared", per_class=["offsets"], class_axes=axes)(4, 2, offsets=[1, 2])
    testing.check_head("declared", offsets=[1, 2, 3, 4, 5])
    assert select_classes(head, [1, 0]).offsets.tolist() == [2, 1]
    with pytest.raises(ValueError, match="pass offsets= with a value for each of the 3"):
        select_classes(head, [1, 0, None])


def test_a_name_that_is_registered_again_is_replaced(tmp_path):
    axes = {"score.weight": 0, "score.bias": 0, "offsets": 0}
    first = registered(class_axes=axes)
    earlier = create_model("test_resnet", "mine", num_classes=2, img_size=32)
    second = registered(class_axes=axes)
    assert list_heads().count("mine") == 1
    assert type(create_head("mine", 4, 2)) is second
    assert type(create_head(first, 4, 2)) is first
    assert type(select_classes(earlier.head, [1, 0])) is first
    round_trip(disturbed(earlier), tmp_path)


def test_a_class_serves_in_place_of_a_name(tmp_path):
    round_trip(create_model("test_resnet", registered(), num_classes=2, img_size=32), tmp_path)
    assert config_of(tmp_path)["head"]["name"] == "mine"

    class Shallow(MLADGHead):
        def __init__(self, in_channels, num_classes):
            super().__init__(in_channels, num_classes, depth=1)

    before, images = list_heads(), torch.randn(2, 3, 64, 64)
    assert create_model("test_resnet", Sound, num_classes=3, width=5).head.width == 5
    model = create_model("test_resnet", Shallow, num_classes=3)
    assert len(model.head.levels.channels) == 3
    assert model(images).logits.shape == (2, 3)
    assert list_heads() == before
    with pytest.raises(TypeError, match=r"options of Sound \(width, offsets\), got \['widht'\]"):
        create_head(Sound, 4, 2, widht=5)


def test_a_head_may_pass_its_arguments_on(tmp_path):
    @register_head("mine")
    class Passing(Sound):
        def __init__(self, *sizes, gain=2, **options):
            super().__init__(*sizes, **options)

    testing.check_head("mine", width=3)
    Classifier(nn.Identity(), Passing(4, num_classes=2, width=3)).save_pretrained(tmp_path)
    assert config_of(tmp_path)["head"]["options"] == {"gain": 2, "width": 3}


def test_upgrade_gives_an_older_save_its_behaviour(tmp_path):
    registered()
    create_model("test_resnet", "mine", num_classes=2).save_pretrained(tmp_path)
    del registry._HEADS["mine"]

    @register_head("mine", upgrade=lambda options: {"gain": 1} | options)
    class Later(Sound):
        def __init__(self, in_channels, num_classes, *, width=None, offsets=None, gain=2):
            super().__init__(in_channels, num_classes, width=width, offsets=offsets)
            self.gain = gain

    assert Classifier.from_pretrained(tmp_path).head.gain == 1
    assert create_head("mine", 4, 2).gain == 2


@pytest.mark.parametrize(("reads", "expected"), [(2, [192, 96]), ("embedding", 96), ("map", 96)])
def test_a_head_gets_what_it_declares(reads, expected):
    @register_head("mine", reads=reads)
    class Echo(nn.Module):
        def __init__(self, in_channels, num_classes):
            super().__init__()
            self.in_channels = in_channels

        def forward(self, features):
            return features

    model = create_model("test_resnet", "mine", num_classes=2)
    got = model(torch.randn(2, 3, 64, 64))
    assert model.head.in_channels == expected
    assert len(got) == 2 if reads == 2 else got.ndim == {"embedding": 2, "map": 4}[reads]


def test_a_subclass_is_not_saved_as_its_parent(tmp_path):
    class Doubled(AvgPoolHead):
        def forward(self, features):
            return super().forward(2 * features)

    model = Classifier(nn.Identity(), Doubled(4, 2))
    assert model.logits_only()(torch.ones(1, 4, 2, 2)).shape == (1, 2)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"is a Doubled.*head=module"):
        Classifier.from_pretrained(tmp_path, backbone=nn.Identity())


@pytest.mark.parametrize(
    ("register", "message"),
    [
        (lambda: registered("csra"), "'csra' is taken by the built-in CSRAHead"),
        (lambda: register_head(Sound), "expected a name"),
        (lambda: register_head("mine")(print), "subclass of nn.Module"),
        (lambda: register_head("mine")(nn.ReLU), r"ReLU\(in_channels, num_classes"),
        (lambda: register_head("mine", reads="maps"), "did you mean 'map'"),
        (lambda: register_head("mine", per_class="prior"), "a list of options"),
    ],
)
def test_bad_registrations_are_refused(register, message):
    before = list_heads()
    with pytest.raises((TypeError, ValueError), match=message):
        register()
    assert list_heads() == before


def changing(**changes):
    """A forward whose fields are these functions of the head, its input and its sound output."""

    def forward(head, x):
        out = Sound.forward(head, x)
        return out._replace(**{key: change(head, x, out) for key, change in changes.items()})

    return {"forward": forward}


def with_logits(change):
    return changing(logits=lambda head, x, out: change(head, x, out.logits))


def initialised(change):
    def construct(head, in_channels, num_classes, *, offsets=None):
        Sound.__init__(head, in_channels, num_classes, offsets=offsets)
        change(head)

    return {"__init__": construct}


def reordered(*fields):
    def forward(head, x):
        out = Sound.forward(head, x)._asdict()
        return namedtuple("Output", fields)(*(out.get(name, out["logits"]) for name in fields))

    return {"forward": forward}


def fails_without_a_width(head, in_channels, num_classes, *, width, offsets=None):
    Sound.__init__(head, in_channels, num_classes, width=width)


def derives_its_width(head, in_channels, num_classes, *, outputs=None):
    Sound.__init__(head, in_channels, outputs or num_classes)
    head.outputs = outputs or num_classes  # recorded, and so kept for the new classes


def drawing(head, x, logits):
    return logits + (random.random() if head.training else 0)


def needs_channels_first(head, x, logits):
    return logits + x.view(len(x), -1).mean(1, keepdim=True)


only_logits = reordered("logits")["forward"]


def keeps_a_secret(head):
    head.secret = random.random()


BROKEN = {
    "builds from its two sizes": {"__init__": fails_without_a_width},
    "non-square features": changing(maps=lambda _, x, out: out.maps + out.maps.mT),
    "leaves its input": {"forward": lambda head, x: Sound.forward(head, x.relu_())},
    "named tuple.*got a tuple": {"forward": lambda head, x: tuple(Sound.forward(head, x))},
    "named tuple.*maps is NoneType": changing(maps=lambda *_: None),
    r"named tuple.*maps has shape \(5,": changing(maps=lambda _, x, out: out.maps[0]),
    "come first": reordered("maps", "logits"),
    "come second": reordered("logits", "extra", "maps"),
    "same in train and eval": {
        "forward": lambda head, x: (Sound.forward if head.training else only_logits)(head, x)
    },
    "finite gradient: spare got none": initialised(
        lambda head: setattr(head, "spare", nn.Parameter(torch.ones(1)))
    ),
    "nn.Linear is called": {
        "forward": lambda head, x: Sound.forward(
            mock.Mock(
                score=head.score,
                offsets=head.offsets,
                mix=lambda x: x @ head.mix.weight.T + head.mix.bias,
            ),
            x,
        )
    },
    "eval is deterministic": with_logits(lambda _, x, z: nn.functional.dropout(z)),
    "come from torch": with_logits(drawing),
    "independent of the rest": with_logits(lambda _, x, z: z - z.mean(0)),
    "one image": with_logits(lambda head, x, z: z / z.std(0) if head.training else z),
    "one class": with_logits(lambda _, x, z: z.squeeze(1)),
    "1×1 map": changing(logits=lambda _, x, out: out.maps.std((2, 3))),
    "maps of any size": changing(
        logits=lambda _, x, out: (out.maps.flatten(2) + x.new_zeros(24)).mean(2)
    ),
    "follows the dtype": with_logits(lambda _, x, z: z.float()),
    "channels_last": with_logits(needs_channels_first),
    "stays on its device.*stayed on the CPU": with_logits(lambda _, x, z: z + torch.ones(z.shape)),
    "reads no value back": with_logits(lambda _, x, z: z + 0 * z.sum().item()),
    "loops over.*more images": with_logits(lambda _, x, z: torch.stack([row + 1 for row in z])),
    "loops over.*more classes": with_logits(
        lambda _, x, z: torch.stack([column + 1 for column in z.T], dim=1)
    ),
    "saves and loads": initialised(keeps_a_secret) | with_logits(lambda h, x, z: z + h.secret),
    "transfers to other classes": {"__init__": derives_its_width},
    "reorder its classes": {},
}


@pytest.mark.parametrize("promise", BROKEN)
def test_check_head_names_the_broken_promise(promise):
    declared = {} if BROKEN[promise] else {"class_axes": {"score.weight": 0, "offsets": 0}}
    register_head("broken", **declared)(type("Broken", (Sound,), BROKEN[promise]))
    random_state = torch.get_rng_state()
    with pytest.raises(AssertionError, match=f"broken breaks the promise that .*{promise}"):
        mlcls.testing.check_head("broken")
    assert torch.get_rng_state().equal(random_state)


def test_no_promise_lacks_a_broken_head():
    for promise in testing._PROMISES:
        keys = [key.split(".*")[0].split(":")[0] for key in BROKEN]
        assert any(key in promise for key in keys), promise


def test_check_head_takes_a_registered_class_and_asks_to_register_another():
    testing.check_head(AvgPoolHead)
    with pytest.raises(ValueError, match=r"register_head.*Unnamed"):
        testing.check_head(type("Unnamed", (AvgPoolHead,), {}))
