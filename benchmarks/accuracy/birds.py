"""The fine-grained recipe on an ImageFolder, adding one part at a time."""

import argparse
from collections.abc import Iterator

import mlcls
from benchmarks.accuracy.search import Result, Run, search, settings
from benchmarks.accuracy.tables import accuracy_table
from examples.recipes.fine_grained import fine_grained_parser, read_splits, train_model
from examples.recipes.learning_rates import FINE_GRAINED

EPOCHS = 6
# Backward passes through the first stages would double the time.
FROZEN = ["conv1", "bn1", "layer1", "layer2"]
STEPS = {
    "effect": "+ the effect",
    "smoothing": "+ label smoothing",
    "center": "+ centre loss",
    "crop": "+ crop view",
    "erase": "+ erased view",
    "fused": "+ fused attention",
}


def tables(options: argparse.Namespace) -> Iterator[str]:
    root = options.data / options.birds
    train, val, names = read_splits(root, validate=True)
    _, test, _ = read_splits(root, validate=False)

    def tune(name: str, head: str, parts: list[str], start: float, climb: bool = True) -> Result:
        def run(lr: float, seed: int) -> Run:
            words = ["--root", root, "--head", head, "--lr", lr, "--seed", seed, "--epochs", EPOCHS]
            words += [f"--no-{part}" for part in STEPS if part not in parts]
            words += ["--no-test-crop"] * (parts != [*STEPS])
            args = settings(fine_grained_parser(), "--freeze", *FROZEN, *words, *options.common)
            model, recipe = train_model(args, train, names)

            on_val, on_test = (recipe.predict(model, split, args) for split in (val, test))
            whole, cropped = (
                {"validation": mlcls.metrics.top_k_accuracy(ours, val.targets), "logits": logits}
                for ours, logits in zip(on_val, on_test, strict=True)
            )
            return whole | {"cropped": cropped}

        return search(name, run, options.out / "birds", start, climb=climb)

    baseline = tune("`avg_pool`", "avg_pool", ["smoothing"], FINE_GRAINED["avg_pool"])
    lr = tune(STEPS["effect"], "interventional", ["effect"], FINE_GRAINED["interventional"]).lr
    results = [baseline]
    for count, name in enumerate(["`interventional`, factual logits", *STEPS.values()]):
        results.append(tune(name, "interventional", [*STEPS][:count], lr, options.search_all))
    whole = results[-1]
    results.append(Result("+ test-time crop", whole.lr, [whole.runs[0]["cropped"]]))
    yield accuracy_table("The fine-grained recipe", results, baseline, test.targets)
