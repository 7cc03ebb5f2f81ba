"""Write one offline page of a run or an evaluation, or a comparison of a sweep's jobs or of several runs.

For a paper, --out results.csv, results.pdf, curves.csv or curves.pdf pools the runs that differ only in their seed.
"""

import argparse
from pathlib import Path

from vlm_rl.errors import exit_on_user_error
from vlm_rl.report import write_report


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m vlm_rl.report", description=__doc__)
    parser.add_argument("folders", nargs="+", metavar="RUN_OR_SWEEP", help="the output_dir of a job or of a sweep")
    parser.add_argument("--out", metavar="FILE", help=".html, .csv or .pdf; default, for one folder: its report.html")
    parser.add_argument(
        "--metric",
        nargs="+",
        default=(),
        metavar="NAME",
        help="of a CSV or PDF file, such as accuracy or policy/entropy",
    )
    arguments = parser.parse_args()
    if len(arguments.folders) > 1 and not arguments.out:
        parser.error("a comparison of several folders needs --out FILE.html")
    with exit_on_user_error():
        out = arguments.out or Path(arguments.folders[0], "report.html")
        out = write_report(arguments.folders, out, arguments.metric)
    print(f"The report is in {out}")


if __name__ == "__main__":
    main()
