"""Turn a launch script for verl, or a list of verl's overrides, into a recipe. The script is read, and never run."""

import argparse
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from vlm_rl.errors import UserError, exit_on_user_error, refuse_any
from vlm_rl.from_verl.launch import is_override, read_launch
from vlm_rl.from_verl.recipe import convert
from vlm_rl.utils.disk import replacing


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m vlm_rl.from_verl", description=__doc__)
    parser.add_argument("words", nargs="+", metavar="SCRIPT_OR_KEY=VALUE", help="a file, its arguments, and overrides")
    parser.add_argument("--out", required=True, type=Path, metavar="FOLDER/NAME.yaml", help="the recipe to write")
    parser.add_argument("--env", metavar="NAME", help="one of our envs, in place of verl's reward")
    parser.add_argument("--overwrite", action="store_true", help="replace the recipe if it exists")
    arguments = parser.parse_intermixed_args(argv)
    words, out = arguments.words, arguments.out.expanduser()
    script = None if is_override(words[0]) and not os.path.isfile(words[0]) else words.pop(0)
    with exit_on_user_error():
        refuse_any(
            (not re.fullmatch(r"\w[\w.-]*\.yaml", out.name, re.ASCII), f"--out {out}: use a name such as mine.yaml"),
            (out.exists() and not arguments.overwrite, f"{out} exists: choose another --out, or add --overwrite"),
        )
        recipe = convert(read_launch(script, words), script or "a list of overrides", arguments.env)
        try:
            with replacing(out) as partial:
                partial.write_text(recipe.text, encoding="utf-8")
        except OSError as error:
            raise UserError(f"cannot write {out}: {error.strerror}") from None
    options = f"--config-dir {shlex.quote(str(out.parent))} +recipe={out.stem}"
    print(f"{recipe.remarks}\n\nWrote {out}. Check it, and then train:")
    print(f"  python -m vlm_rl.check {options}\n  python -m vlm_rl.main {options}")


if __name__ == "__main__":
    main()
