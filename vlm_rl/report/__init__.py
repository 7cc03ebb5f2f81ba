"""Writes a page, a table or a figure of a run, an evaluation or a comparison. See docs/after_training.md."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from vlm_rl.errors import UserError
from vlm_rl.utils.disk import replacing

__all__ = ["refresh", "write_report"]

log = logging.getLogger(__name__)


def write_report(folders: Sequence[str | Path], out: str | Path, metrics: Sequence[str] = ()) -> Path:
    """As HTML, one run or evaluation gets its own page, and a sweep or several folders get a comparison.

    As CSV or PDF, the results or the curves of `metrics` are pooled over seeds.
    """
    out, paths = Path(out).expanduser().absolute(), [Path(folder).expanduser().resolve() for folder in folders]
    if out.is_dir() or out.suffix.lower() not in (".html", ".htm", ".csv", ".pdf"):
        raise UserError(f"--out {out} is not an HTML, CSV or PDF file: give a file that ends in .html, .csv or .pdf")
    if out.suffix.lower() in (".csv", ".pdf"):
        from vlm_rl.report.paper import file_of

        write = file_of(paths, out, metrics)
    elif metrics:
        raise UserError("--metric is for a CSV or PDF file, and the page shows every metric: leave it out")
    else:
        from vlm_rl.report.pages import page_of

        write = partial(Path.write_bytes, data=page_of(paths, out).encode(errors="replace"))
    try:
        with replacing(out, shared=True) as unfinished:  # each job of a sweep writes the sweep's page
            write(unfinished)
    except OSError as error:
        raise UserError(f"cannot write {out}: {error.strerror}. Choose another path with --out") from None
    return out


def refresh(folder: str | Path) -> Path | None:
    """Write the folder's report.html. A failure only warns and returns None, because it must not stop a run."""
    try:
        return write_report([folder], Path(folder, "report.html"))
    except Exception as error:
        log.warning(f"The report of {folder} was not written ({type(error).__name__}: {error})")
        return None
