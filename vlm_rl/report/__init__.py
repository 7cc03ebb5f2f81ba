"""Writes an offline HTML report of a run, an evaluation or a comparison. See docs/after_training.md."""

import logging
from collections.abc import Sequence
from pathlib import Path

from vlm_rl.errors import UserError
from vlm_rl.utils.disk import replacing

__all__ = ["refresh", "write_report"]

log = logging.getLogger(__name__)


def write_report(folders: Sequence[str | Path], out: str | Path) -> Path:
    """One run or evaluation gets its own page. A sweep, or several folders, gets a comparison."""
    from vlm_rl.report.pages import page_of

    out = Path(out).expanduser().absolute()
    if out.is_dir() or out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out {out} is not an HTML file: give a file that ends in .html")
    page = page_of([Path(folder).expanduser().resolve() for folder in folders], out)
    try:
        with replacing(out, shared=True) as partial:  # each job of a sweep writes the sweep's page
            partial.write_bytes(page.encode(errors="replace"))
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
