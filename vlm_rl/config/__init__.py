"""What was asked for: from a command line to checked settings."""

from vlm_rl.config.command import CheckSweep, compose, resume_command, run_command, to_settings
from vlm_rl.config.stored import note_changed_settings, refuse_to_replace, with_rows_of, write_settings

__all__ = [
    "CheckSweep",
    "compose",
    "note_changed_settings",
    "refuse_to_replace",
    "resume_command",
    "run_command",
    "to_settings",
    "with_rows_of",
    "write_settings",
]
