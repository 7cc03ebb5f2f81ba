import pytest
import torch
from PIL import Image

from tests.helpers import ask, load_policy, noise
from vlm_rl.models.vision_cache import VisionCache


def features(policy, image):
    with torch.no_grad():
        return policy.image_features(policy.family.render(ask(image, "?")).images)[0]


def test_the_least_recently_used_features_go_first_under_the_cap():
    cache, cpu = VisionCache(max_bytes=100), torch.device("cpu")
    for name in "abc":
        cache.put(name, torch.zeros(1000)[:10])
        cache.get("a", cpu)
    assert [cache.get(name, cpu) is not None for name in "abc"] == [True, False, True]
    assert cache.bytes == 80 and cache.get("a", cpu).untyped_storage().nbytes() == 40


def test_features_move_to_the_host_while_their_image_is_in_use():
    cache, cpu = VisionCache(max_bytes=40, host_bytes=80), torch.device("cpu")

    def held_after(images):
        for name, image in images.items():
            cache.put(name, torch.zeros(10), image=image)
        return "".join(name for name in "abcdef" if cache.get(name, cpu) is not None)

    assert held_after({name: noise(8, 8) for name in "abcd"}) == "abd"  # the host is full
    assert held_after({name: noise(8, 8) for name in "ef"}) == "ef"  # the earlier images are gone


def test_a_cap_of_zero_still_gives_the_features(tiny):
    uncached = load_policy(tiny("qwen3_vl"), vision_cache_mb=0)
    assert torch.equal(features(uncached, noise(64, 64)), features(load_policy(tiny("qwen3_vl")), noise(64, 64)))
    assert uncached.vision_cache.bytes == 0


@pytest.mark.parametrize("name", ["qwen2_vl", "idefics3"])
def test_the_same_bytes_in_another_shape_or_palette_are_another_image(tiny, name):
    buffer = noise(56, 112).tobytes()
    images = [Image.frombytes("RGB", size, buffer) for size in ((56, 112), (112, 56))]
    for colour in ((255, 0, 0), (0, 0, 255)):
        images.append(Image.new("P", (56, 56)))
        images[-1].putpalette(colour)
    policy = load_policy(tiny(name))
    for image in images:
        assert torch.equal(features(policy, image), features(load_policy(tiny(name)), image))
    assert len({float(features(policy, image).sum()) for image in images}) == 4


def test_features_on_disk_serve_the_same_weights_and_settings_alone(tiny, tmp_path):
    image = noise(128, 128)
    first = features(load_policy(tiny("qwen3_vl"), vision_cache_dir=str(tmp_path)), image)
    again = load_policy(tiny("qwen3_vl"), vision_cache_dir=str(tmp_path))
    again.model.model.visual.register_forward_pre_hook(lambda *_: pytest.fail("the tower ran again"))
    assert torch.equal(features(again, image), first)
    for folder, settings in [(tiny("qwen3_vl", seed=1), {}), (tiny("qwen3_vl"), {"max_pixels": 64 * 64})]:
        cached = features(load_policy(folder, vision_cache_dir=str(tmp_path), **settings), image)
        assert torch.equal(cached, features(load_policy(folder, **settings), image))
