"""Write a model's reply to each photo of a folder, or to each row of a table. It is asked as it was in training.

Settings follow as KEY=VALUE, such as nproc=8, rollout=vllm or sampling.max_new_tokens=512.
"""

import argparse
from pathlib import Path

from vlm_rl.config.command import log_to_console
from vlm_rl.data_prep.command import add_table_options
from vlm_rl.errors import exit_on_user_error
from vlm_rl.predict.job import predict
from vlm_rl.predict.options import Options


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m vlm_rl.predict", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("model", metavar="RUN_OR_MODEL", help="a run for its last checkpoint, a checkpoint, an export or a hub id")
    add("overrides", nargs="*", metavar="KEY=VALUE")
    add("--source", required=True, type=Path, metavar="FOLDER_OR_TABLE")
    add("--out", required=True, type=Path, metavar="FILE", help="a .csv, .xlsx, .jsonl or .parquet file")
    add(
        "--prompt", metavar="TEXT", help="the question (default: the table's column, or else that of the training data)"
    )
    add("--env", metavar="NAME", help="for a model that was trained on a mix: the env that asks")
    add("--batch-size", type=int, metavar="N", help="rows that a rank samples at once (default: as in evaluation)")
    add("--trust-code", action="store_true", help="run the env's code that an export names")
    add_table_options(parser, with_subset=False)
    arguments = vars(parser.parse_intermixed_args())
    overrides = arguments.pop("overrides")
    log_to_console()
    with exit_on_user_error():
        print(predict(Options(**arguments), overrides))


if __name__ == "__main__":
    main()
