"""Coverage-guided fuzzing of the parsers: pip install atheris, then

python -m tests.properties.fuzz CORPUS_FOLDER -max_total_time=180 -max_len=200 -timeout=10
"""

import sys

import atheris

with atheris.instrument_imports(include=["vlm_rl", "data_prep"]):
    from tests.properties.parsers import LABELS, PIECES, check, env_named

    for name in LABELS:
        env_named(name)

NAMES = [*PIECES, "geospot", "geospot", "geo3k"]  # more turns for the larger parsers


def check_bytes(data):
    """The first byte picks the parser. Bytes from 128 up stand for pieces of its language."""
    if data:
        name = NAMES[data[0] % len(NAMES)]
        check(name, "".join(chr(byte) if byte < 128 else PIECES[name][byte % len(PIECES[name])] for byte in data[1:]))


if __name__ == "__main__":
    check("geospot", "Paris")  # the gazetteer loads outside the time limit
    atheris.Setup(sys.argv, check_bytes)
    atheris.Fuzz()
