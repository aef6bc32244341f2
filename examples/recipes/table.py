"""Train any multi-label head on your own photos and table of tags, and print its scores.

A column `split` with train, val and test is honoured. Otherwise 15% of the photos choose the best
epoch, and another 15% are the test.
"""

from pathlib import Path

import mlcls

from .multilabel import multilabel_parser, run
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
    add("--separator", default="|", help="what stands between the tags of one cell")
    add("--columns", nargs="+", help="a column of 0 and 1 for each class, in place of --tags")
    add("--encoding", default="utf-8", help="of a text file")
    add("--groups", help="a column, such as the patient, whose photos stay in one part")
    args = parser.parse_args(arguments)
    if args.hold_out is not None:
        parser.error("the table's column split chooses the validation photos; drop --hold-out")

    layout = {"tags": args.tags, "separator": args.separator}
    if args.columns:
        layout = {"columns": args.columns}
    table = mlcls.labels.read_table(
        args.table, id=args.id, ignore_index=UNKNOWN, encoding=args.encoding, **layout
    )
    train, val, test = (
        Split([str(args.photos / table.ids[row]) for row in rows], table.targets[rows])
        for rows in table.split(groups=args.groups)
    )
    with process_group():
        run(args, train, test, table.class_names, aliases={}, val=val)
