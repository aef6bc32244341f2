"""Train any multi-label head on your own images and table of labels, and print its scores.

A column `split` with train, val and test is honoured. Otherwise 15% of the images choose the best
epoch, and another 15% are the test.
"""

from pathlib import Path

import mlcls

from .multilabel import multilabel_parser, run
from .options import parse
from .photos import Split
from .processes import process_group
from .steps import UNKNOWN


def main(arguments: list[str] | None = None) -> None:
    parser = multilabel_parser(__doc__)
    add = parser.add_argument_group("data, as in mlcls.labels.read_table").add_argument
    add("--photos", type=Path, required=True, help="the folder in which the table's ids are files")
    add("--table", type=Path, required=True, help="a text, .xlsx or .parquet file")
    add("--id", default="image", help="the column of file names")
    add("--tags", default="tags", help="the column of tags")
    add("--separator", help="what stands between the tags of one cell, if not |")
    add("--columns", nargs="+", help="a column of 0 and 1 for each class, in place of --tags")
    add("--encoding", default="utf-8", help="of a text file")
    add("--groups", help="a column, such as the patient, whose images stay in one part")
    args = parse(parser, arguments)
    if args.hold_out is not None:
        parser.error("the table's column split chooses the validation images; drop --hold-out")

    layout = {"tags": args.tags, "separator": args.separator or "|"}
    if args.columns:
        layout = {"columns": args.columns}
    options = {"id": args.id, "ignore_index": UNKNOWN, "encoding": args.encoding}
    table = mlcls.labels.read_table(args.table, **options, **layout)
    if not (args.separator or args.columns) and table.targets.sum(dim=1).max() < 2:
        # No cell has a bar, so leave it to read_table to refuse one such as "cat,dog".
        mlcls.labels.read_table(args.table, **options, tags=args.tags)
    paths = [str(args.photos / name) for name in table.ids]
    train, val, test = (
        Split([paths[row] for row in rows], table.targets[rows])
        for rows in table.split(groups=args.groups, photos=paths)
    )
    with process_group():
        run(args, train, test, table.class_names, aliases={}, val=val)
