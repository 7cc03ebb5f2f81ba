"""What must hold of any text, for each parser. The property tests and the fuzzer both call these."""

import math
from contextlib import suppress
from functools import cache

from PIL import Image

from data_prep import cells
from tests.envs.helpers import build_env, make_task
from vlm_rl.data.prompts import build_messages, escape
from vlm_rl.envs.judge import _read_score
from vlm_rl.errors import BadRow
from vlm_rl.types import Reply

IMAGE = Image.new("RGB", (64, 48))
LABELS = {
    "geospot": '{"country": "US", "region": "Georgia", "city": "Nowheresville", "lat": 33.7, "lon": -84.4}',
    "geo3k": r"2 \sqrt { 3 } x",
    "vqa": ["two", "2", "2", "a pair"],
    "nlvr2": "true",
    "caption": ["a brown dog runs", "two dogs"],
    "zoom": "two",
}
_COMMON = r"<think>|</think>|<answer>|</answer>|\boxed{|}|{|Answer:|**|\text{|" + '\n| |,|.|"|[|]|-|1|45.1|İ|²|٣'
_OWN = {
    "geospot": r"Country:|City:|Region:|Coordinates:|Georgia|Paris|Atlanta|USA|CA|Hong Kong|China|Berlin|Nowheresville"
    r"""| or | not | near |maybe|State|lat |lon |°|'|N|W|\u00e9|\ud800|"city":|<city>|{"lat":|, "lon":""",
    "geo3k": r"\frac|\sqrt|\pi|^|(|)|/|*|+|=|x|0|9|e|1e999| cm|\angle|^\circ|2 \sqrt { 3 } x",
    "vqa": "two|2|a pair|the|none|'|?",
    "nlvr2": "true|false|yes|no|not |n't |really |is this statement true",
    "caption": "a |brown |dog |runs|two dogs|'s|犬",
    "zoom": "zoom|zoom 0 0 |top |left |center|1000 |-5 |99999999 |two",
    "judge": "Score: |/10|10|11|*",
    "prompt": r"<image>|<\image>|<|\|image>",
    "cell": "°|'|″|N|S|W|e|45|nan|+|;|, 2.35|['|']|\\",
}
PIECES = {name: [*_COMMON.split("|"), *own.split("|")] for name, own in _OWN.items()}


@cache
def env_named(name):
    env = build_env(name)
    env.prepare(lambda: [LABELS[name], "a cat"], evaluation=False)
    return env


def check_reply(name, text, label=None):
    """A reply earns from 0 to 1, in all and in each part, and gives finite figures."""
    env = env_named(name)
    state, _ = env.reset(make_task(LABELS[name] if label is None else label, [IMAGE]))
    _, _, reward, _, info = env.step(state, Reply(text))
    assert reward is not None, info["error"]
    assert all(0 <= score <= 1 for score in [reward, *(info[key] for key in info if key.startswith("reward/"))])
    assert all(math.isfinite(value) for value in info.values() if isinstance(value, float))


def check_label(name, text):
    """A label is refused with a message, or can be scored."""
    task = make_task(text, [IMAGE])
    try:
        env_named(name).check(task.row)
    except BadRow:
        return
    check_reply(name, env_named(name).demonstrate(task)[-1], text)


def check(name, text):
    if name in LABELS:
        check_reply(name, text)
        check_label(name, text)
    elif name == "judge":
        with suppress(ValueError):
            assert 0 <= _read_score(text) <= 1
    elif name == "prompt":
        [message] = build_messages("<image>" + escape(text), [IMAGE], lambda image: image)
        assert "".join(message.content[1:]) == text
    else:
        cells.items(text)
        with suppress(BadRow):
            lat, lon = cells.position(*cells.split_position(text))
            assert abs(lat or 0) <= 90 and abs(lon or 0) <= 180
