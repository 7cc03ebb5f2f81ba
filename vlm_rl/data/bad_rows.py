"""What becomes of a row that cannot be used, in training and in evaluation."""

from vlm_rl.errors import BadRow, LastingFault, Unreachable

OUTAGE_ROWS = 16


def refusal(fault: BadRow) -> BadRow:
    """The error under `data.on_bad_row=error`."""
    if isinstance(fault, Unreachable):
        return BadRow(f"{fault}\nRun the same command once its server answers, or set data.on_bad_row=skip.")
    return BadRow(f"{fault}\nFix the row, or set data.on_bad_row=skip.")


class OutageWatch:
    """Tells a server that is down from a few dead links."""

    def __init__(self) -> None:
        self._streak = 0

    def note(self, result: object) -> None:
        """What came of loading the next row."""
        self._streak = self._streak + 1 if isinstance(result, Unreachable) else 0
        if self._streak >= OUTAGE_ROWS:
            raise LastingFault(
                f"{self._streak} rows in a row could not be reached, which is an outage, so none of them is skipped. "
                f"The same command resumes once their server answers. The last: {result}"
            )
