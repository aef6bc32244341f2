"""From a folder of images to a table of their tags, in one process or in several."""

import hashlib
import json
import os
import sys
import time
from argparse import Namespace
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, suppress
from itertools import chain, islice, zip_longest

import torch
import torch.distributed as dist
from huggingface_hub import try_to_load_from_cache
from tqdm import tqdm

import mlcls
from mlcls.command._inputs import Listing, images_in
from mlcls.command._output import Output, reserved, write_notes
from mlcls.labels import escape_cell

BACKBONE = "transformers:google/siglip2-base-patch16-224"
SECONDS_BETWEEN_WRITES = 1.0
_ROWS_PER_MESSAGE = 64

# An image's row, or the reason why it has none.
_Result = list[str] | str


def tag(args: Namespace) -> None:
    """Under torchrun, the first rank lists the images and writes the table, and all ranks tag."""
    if int(os.environ.get("RANK", 0)) > 0 and _ranks() > 1:
        with closing(_on_all_ranks(_load(args), args, [])) as results:
            list(results)
        return
    listing = images_in(args.folder)
    with reserved(args.out):
        model = _load(args)
        names = model.class_names or range(model.predict_logits([], progress=False).shape[1])
        chances = [" ".join(f"p({name})".split()) for name in names if args.probabilities]
        output = Output(args.out, ["image", "tags", *chances], _origin(model, args))
        todo = [image for image in listing.stamps if image not in output]
        with closing(_on_all_ranks(model, args, todo)) as results:
            added = _write(output, listing, todo, results)
        _report(output, listing, added)


def _ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def _load(args: Namespace) -> mlcls.Classifier:
    with suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    if has_gpu := torch.cuda.is_available():  # First, since names are read on the current GPU.
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    if args.names:
        repository = BACKBONE.removeprefix("transformers:")
        if args.model == BACKBONE and not try_to_load_from_cache(repository, "model.safetensors"):
            print("The first run downloads 1.5 GB.", file=sys.stderr)
        model = mlcls.create_model(
            args.model, "text_match", class_names=args.names, prompts=args.prompts, pretrained=True
        )
    else:
        model = mlcls.Classifier.from_pretrained(args.model)
    if args.tiles not in (None, model.tiles):
        if model.thresholds is not None or model.calibration is not None:
            raise ValueError(
                f"the model's decisions were tuned with --tiles {model.tiles}; leave out --tiles, "
                f"or tune them again with tiles={args.tiles}"
            )
        model.tiles = args.tiles
    model.eval().predict([], progress=False)  # It refuses thresholds that no longer hold.
    return model.cuda() if has_gpu else model


def _origin(model: mlcls.Classifier, args: Namespace) -> dict[str, object]:
    """All that decides the rows, so that a table is never continued with another model."""
    facts: list[object] = [model.single_label]
    tensors: list[torch.Tensor | None] = []
    if args.names:  # The names' vectors differ in their last digits between devices.
        facts += [sorted(model.class_names or []), args.model, args.prompts]
    else:
        facts += [model.class_names, model.backbone.preprocessing, model.rules]
        tensors += [*model.state_dict().values(), model.thresholds]
        tensors += vars(model.calibration).values() if model.calibration else []
    digest = hashlib.sha256(repr(facts).encode())
    for tensor in (tensor for tensor in tensors if tensor is not None):
        digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    return {
        "folder": str(args.folder.resolve()),
        "choice of --probabilities": args.probabilities,
        "number of tiles": model.tiles,
        "model or list of names": digest.hexdigest(),
    }


def _tagged(
    model: mlcls.Classifier, args: Namespace, images: list[str]
) -> Generator[_Result, None, None]:
    # A list in quotes keeps names apart that hold the separator.
    is_plain = not any(mark in name for name in model.class_names or [] for mark in "|\r\n")
    reasons: list[str] = []
    stream = model.predict_stream(
        [os.path.join(args.folder, image) for image in images],
        progress=False,
        on_error=lambda _, error: reasons.append(str(error)),
    )
    with closing(stream):
        for image, prediction in zip(images, stream, strict=True):
            if prediction is None:
                yield reasons.pop(0)
                continue
            names = [name for name, _ in prediction.labels]
            tags = "|".join(names) if is_plain else json.dumps(names, ensure_ascii=False)
            chances = prediction.probabilities.tolist() if args.probabilities else []
            yield [escape_cell(image), escape_cell(tags), *map("{:.4f}".format, chances)]


def _on_all_ranks(
    model: mlcls.Classifier, args: Namespace, images: list[str]
) -> Generator[_Result, None, None]:
    """Share out the first rank's images, and give it all their results in order."""
    if (ranks := _ranks()) == 1:
        yield from _tagged(model, args, images)
        return
    dist.init_process_group("gloo")
    with ExitStack() as stack:
        stack.callback(dist.destroy_process_group)
        dist.broadcast_object_list(message := [images])
        images, rank = message[0], dist.get_rank()
        own = stack.enter_context(closing(_tagged(model, args, images[rank::ranks])))
        for _ in range(0, len(images), ranks * _ROWS_PER_MESSAGE):
            shares: list[list[_Result]] = [[]] * ranks
            dist.gather_object([*islice(own, _ROWS_PER_MESSAGE)], shares if rank == 0 else None)
            yield from (result for result in chain(*zip_longest(*shares)) if result is not None)


def _write(output: Output, listing: Listing, todo: list[str], results: Iterator[_Result]) -> int:
    """Add the rows, enter the failures in `listing`, and count the rows."""
    rows, added, last_write = dict[str, list[str]](), 0, time.monotonic()
    with tqdm(total=len(todo), unit=" images", disable=None) as bar:
        for done, (image, result) in enumerate(zip(todo, results, strict=True), 1):
            if isinstance(result, str):
                listing.unreadable[image] = result
            else:
                rows[image] = result
            bar.update()
            is_due = time.monotonic() >= last_write + SECONDS_BETWEEN_WRITES or done == len(todo)
            if rows and is_due:
                output.add(rows.values(), {image: listing.stamps[image] for image in rows})
                rows, added, last_write = {}, added + len(rows), time.monotonic()
    return added


def _report(output: Output, listing: Listing, added: int) -> None:
    had = sum(image in output for image in listing.stamps)
    print(f"Images added to {output.path}: {added:,}." + f" It had {had:,} already." * bool(had))
    again = "it has changed since it was tagged; delete its row to have it tagged again"
    changed = {im: again for im, stamp in listing.stamps.items() if output.was_replaced(im, stamp)}
    for kind, reasons, what in [
        ("unreadable", listing.unreadable, "Files that could not be read"),
        ("changed", changed, "Images that changed since they were tagged, and keep their old rows"),
    ]:
        write_notes(notes := output.path.with_suffix(f".{kind}.csv"), reasons)
        if reasons:
            print(
                f"{what}: {len(reasons):,}, such as {min(reasons)}. See {notes}.", file=sys.stderr
            )
