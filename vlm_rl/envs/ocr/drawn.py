"""Synthetic labels of two lines: two words, and an order number."""

from collections.abc import Iterator

from vlm_rl.envs.drawing import COLORS, SHAPES, Record, canvas, deal, draw_text, drawn_set, jitter, record, scene_rng


def _scene(split: str, scene: int) -> Iterator[Record]:
    rng, image = scene_rng("ocr", split, scene), canvas()
    words = f"{deal(list(COLORS), 'color', split, scene)} {deal(SHAPES, 'shape', split, scene)}"
    lines = [rng.choice((str.upper, str.title, str.lower))(words), f"{rng.randrange(10**8):08}"]
    for number, line in enumerate(lines):
        draw_text(image, line, jitter(rng, (256, 200 + 110 * number), 14), rng.randint(36, 48))
    yield record("ocr", [image], "Transcribe the text in this image.", "\n".join(lines), "label")


draw = drawn_set(_scene)
