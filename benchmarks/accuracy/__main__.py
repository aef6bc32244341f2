"""Train every method and print the tables: `python -m benchmarks.accuracy --data DIR`.

Every finished run is kept in --out, so the same command resumes. After a change to the code or
to an option, choose a new folder.
"""

import argparse
from pathlib import Path

from benchmarks.accuracy import (
    frozen_heads,
    graph_heads,
    imperfect_labels,
    localization,
    names,
)
from examples.recipes.learning_rates import DINOV2, RESNET

# Each study, and the folders of --data that it reads. "coco" stands for that option.
STUDIES = {
    "frozen": (frozen_heads.tables, ["coco", "ucmerced", "pa100k"]),
    "graphs": (graph_heads.tables, ["coco"]),
    "own-head": (graph_heads.own_head_tables, ["coco"]),
    "imperfect": (imperfect_labels.tables, ["coco"]),
    "names": (names.tables, ["coco", "ucmerced", "pa100k"]),
    "localization": (localization.tables, ["VOCdevkit"]),
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options go to the trainer.", allow_abbrev=False
    )
    parser.add_argument("--data", type=Path, required=True, help="holds the data sets")
    parser.add_argument(
        "--coco", default="coco4k", help="a folder in --data, with photos/ and tags.csv"
    )
    parser.add_argument("--backbones", nargs="+", default=[DINOV2, RESNET], help="to freeze")
    parser.add_argument("--cache", default="runs/features", help="where their features are kept")
    parser.add_argument("--vectors", help="a word-vector file, for mladg and ml_gcn")
    parser.add_argument("--conceptnet", help="ConceptNet's assertions, for mladg")
    parser.add_argument("--only", nargs="+", choices=STUDIES, default=[*STUDIES])
    parser.add_argument(
        "--search-all",
        action="store_true",
        help="search the learning rate of ablations and slow heads too; on frozen "
        "features, also give every row three seeds",
    )
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"))
    options, options.common = parser.parse_known_args(arguments)
    for name in options.only:
        for needed in STUDIES[name][1]:
            folder = vars(options).get(needed, needed)
            if not (options.data / folder).is_dir():
                parser.error(f"no {folder} in {options.data}; correct --data, or use --only")
    for name in options.only:
        tables = "\n\n".join(STUDIES[name][0](options))
        (options.out / f"{name}.md").write_text(tables + "\n", encoding="utf-8")
        print(f"\n{tables}\n", flush=True)


if __name__ == "__main__":
    main()
