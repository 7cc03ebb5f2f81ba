"""An image is preprocessed once, on the thread that loads its row, and kept no longer than the row."""

import torch

from tests.helpers import ask, load_policy, noise, train_colours
from vlm_rl.models.families import pixel_cache
from vlm_rl.models.families.qwen_vl import QwenVL
from vlm_rl.models.loading import ModelLoader
from vlm_rl.settings import ModelSettings


def family_of(folder):
    return ModelLoader(ModelSettings(path=folder, device="cpu")).family


def test_a_trained_tower_preprocesses_each_image_once_and_ahead(tiny, tmp_path, monkeypatch):
    preprocess, tower_input, done, passes = QwenVL.preprocess, QwenVL.tower_input, [], []

    def noted(family, image):
        done.append(image.digest)
        return preprocess(family, image)

    def after_preprocessing(family, images, device):
        passes.extend(image.digest in done for image in images)
        return tower_input(family, images, device)

    monkeypatch.setattr(QwenVL, "preprocess", noted)
    monkeypatch.setattr(QwenVL, "tower_input", after_preprocessing)
    train_colours(tiny("qwen2_vl"), tmp_path / "run", "model.freeze_vision=false")
    assert len(done) == len(set(done)) == 4 and len(passes) >= 8 and all(passes)


def test_an_image_whose_features_are_known_is_not_preprocessed(tiny):
    policy = load_policy(tiny("qwen2_vl"))
    policy.image_features(policy.family.render(ask(noise(56, 56))).images)
    seen, new = ask(noise(56, 56)), ask(noise(56, 56, seed=1))
    policy.preprocess_images(seen)
    assert not policy.family.pixel_cache.bytes
    policy.preprocess_images(new)
    assert policy.family.pixel_cache.bytes


def test_the_cache_is_bounded_and_lets_go_with_the_row(tiny, monkeypatch):
    family, rows = family_of(tiny("qwen2_vl")), [ask(noise(56, 56, seed)) for seed in range(4)]
    family.preprocess_ahead(rows[0], bool)
    each = family.pixel_cache.bytes
    monkeypatch.setattr(pixel_cache, "MAX_BYTES", 2 * each)
    images = [image for row in rows for image in family.render(row).images]
    expected = torch.cat([family.patches([image])[0] for image in images])
    torch.testing.assert_close(family.tower_input(images, "cpu").flatten(1), expected)
    assert family.pixel_cache.bytes == 2 * each > 0
    del rows[0], images[0]
    assert family.pixel_cache.bytes == each


def test_an_image_that_an_env_has_drawn_on_is_preprocessed_again(tiny):
    family, image = family_of(tiny("qwen2_vl")), noise(56, 56)
    family.preprocess_ahead(ask(image), bool)
    image.paste((255, 0, 0), (0, 0, 30, 30))
    images = family.render(ask(image)).images
    torch.testing.assert_close(family.tower_input(images, "cpu").flatten(1), family.patches(images)[0])
