"""What the user's files hold in these tests."""

import json
from pathlib import Path

SECRET = "sk-A1b2C3d4E5f6G7h8J9k0"
NAMES = [f"{number}.png" for number in range(5)]


def write_lines(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
