import base64
import struct
import zipfile
from io import BytesIO

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps, JpegImagePlugin

from tests.data.samples import encoded, half_a_jpeg, noise
from vlm_rl.data.images import image_size, load_image
from vlm_rl.data.references import is_inline, read_image_bytes
from vlm_rl.errors import BadRow


def tagged(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def test_an_inline_image_is_told_from_an_address():
    text = base64.b64encode(encoded(noise(), "JPEG")).decode()
    assert is_inline(text) and is_inline(f"data:image/jpeg;base64,{text}")
    assert not any(map(is_inline, ["/9j/a.jpg", "data/a.jpg", "s3://bucket/a.jpg", ""]))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"])
def test_every_kind_of_reference_gives_the_same_file(tmp_path, format):
    data = encoded(noise(), format)
    path = tmp_path / "a [1] é.img"
    path.write_bytes(data)
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("in/a.img", data)
    text = base64.b64encode(data).decode()
    for reference in [
        data,
        path,
        str(path),
        path.name,
        f"file://{path}",
        f"zip://in/a.img::{tmp_path}/all.zip",
        text,
        base64.encodebytes(data).decode(),
        base64.urlsafe_b64encode(data).decode().rstrip("="),
        f"data:image/{format.lower()};base64,{text}",
        {"bytes": data, "path": "gone.jpg"},
        {"bytes": None, "path": path.name},
        {"type": "image", "image": f"file://{path}"},
        {"image_url": {"url": str(path)}},
    ]:
        assert read_image_bytes(reference, str(tmp_path)) == data


def test_a_relative_path_is_sought_beside_the_file_then_in_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    noise(3, 3).save("a.png")
    assert image_size("a.png", str(tmp_path / "data")) == (3, 3)
    noise(5, 5).save("data/a.png")
    assert image_size("a.png", str(tmp_path / "data")) == (5, 5)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_images_come_out_upright(tmp_path, format, orientation):
    data = encoded(noise(), format, exif=tagged(orientation))
    (tmp_path / "photo").write_bytes(data)
    expected = ImageOps.exif_transpose(Image.open(BytesIO(data)))
    for reference in (data, tmp_path / "photo"):
        image = load_image(reference)
        assert image.size == image_size(reference) == ((24, 32) if orientation > 4 else (32, 24))
        assert image.tobytes() == expected.tobytes() == ImageOps.exif_transpose(image).tobytes()


def test_broken_exif_data_does_not_spoil_the_picture():
    assert load_image(encoded(noise(), "PNG", exif=b"Exif\0\0nonsense")).tobytes() == noise().tobytes()


def line(mode, background, ink):
    image = Image.new(mode, (16, 16), background)
    for x in range(16):
        image.putpixel((x, 8), ink)
    return image


def palette_line():
    image = line("P", 0, 1)
    image.putpalette([0, 0, 0, 0, 0, 0])
    return image


@pytest.mark.parametrize(
    ("data", "background", "ink"),
    [
        (encoded(line("RGBA", (0, 0, 0, 0), (0, 0, 0, 255))), 255, 0),
        (encoded(line("LA", (0, 0), (0, 255))), 255, 0),
        (encoded(palette_line(), transparency=0), 255, 0),
        (encoded(palette_line(), transparency=bytes([0, 128])), 255, 127),
        (encoded(line("RGB", (1, 1, 1), (0, 0, 0)), transparency=(1, 1, 1)), 255, 0),
        (encoded(line("CMYK", (0, 0, 0, 0), (0, 0, 0, 255)), "JPEG", quality=100), 255, 0),
        (encoded(line("I;16", 200 * 257, 50 * 257)), 200, 50),
        (encoded(line("I;16", 7, 50 * 257), transparency=7), 255, 50),
        (encoded(line("I", 200 * 257, 50 * 257), "TIFF"), 200, 50),
        (encoded(line("F", 1.0, 0.2), "TIFF"), 255, 51),
        (encoded(line("1", 1, 0)), 255, 0),
    ],
    ids=[
        "RGBA",
        "LA",
        "palette",
        "palette-alpha",
        "colour-key",
        "CMYK",
        "16-bit",
        "16-bit-key",
        "32-bit",
        "float",
        "1-bit",
    ],
)
def test_a_dark_line_stays_visible_in_every_mode(data, background, ink):
    image = load_image(data)
    assert image.mode == "RGB"
    np.testing.assert_allclose([image.getpixel((4, 2)), image.getpixel((4, 8))], [[background] * 3, [ink] * 3], atol=2)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_the_size_comes_without_decoding(monkeypatch, format):
    data = encoded(noise(), format)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("decoded"))
    assert image_size(data) == (32, 24)


@pytest.mark.parametrize("read", [load_image, image_size])
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"])
def test_half_a_file_is_named(tmp_path, read, format):
    data = encoded(noise(128, 128), format)
    (tmp_path / "half").write_bytes(data[: len(data) // 2])
    with pytest.raises(BadRow, match="'half' is"):
        read("half", str(tmp_path))


def test_a_thumbnail_does_not_hide_that_a_jpeg_was_cut():
    data = encoded(noise(128, 128), "JPEG", comment=encoded(noise(8, 8), "JPEG"))
    with pytest.raises(BadRow, match="damaged"):
        image_size(data[:-2000])


def test_bytes_after_a_jpegs_end_are_harmless(monkeypatch):
    data = encoded(noise(), "JPEG") + b"a phone's trailer"
    monkeypatch.setattr(JpegImagePlugin.JpegImageFile, "load", lambda self: pytest.fail("decoded"))
    assert image_size(data) == (32, 24)


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("missing.jpg", "'missing.jpg'.*not found"),
        (b"", "empty"),
        ({"bytes": None, "path": None}, "empty"),
        (b"<html>", "no known format"),
        (encoded(noise(), "EPS"), "no known format"),
        ({"bytes": half_a_jpeg(), "path": "cat.jpg"}, "'cat.jpg' is damaged"),
        ("data:image/png;base64,A", "embedded image cannot be read"),
        (7, "7 is not an image"),
    ],
    ids=range(8),
)
def test_bad_references_say_what_is_wrong(tmp_path, reference, message):
    with pytest.raises(BadRow, match=message):
        load_image(reference, str(tmp_path))


def test_the_limits_hold(tmp_path, monkeypatch, web):
    data = encoded(noise())
    monkeypatch.setattr("vlm_rl.data.images.MAX_PIXELS", 32 * 24 - 1)
    with pytest.raises(BadRow, match="more than 767 pixels"):
        image_size(data)
    monkeypatch.setattr("vlm_rl.data.references.MAX_BYTES", len(data) - 1)
    (tmp_path / "a.png").write_bytes(data)
    web.replies["/a.png"] = [data]
    for reference in (data, tmp_path / "a.png", f"{web.url}/a.png"):
        with pytest.raises(BadRow, match="larger than"):
            read_image_bytes(reference)


def jpeg_header_of(width, height):
    data = bytearray(encoded(noise(), "JPEG"))
    start = data.index(b"\xff\xc0") + 5
    data[start : start + 4] = struct.pack(">HH", height, width)
    return bytes(data)


@pytest.mark.filterwarnings("error")
def test_a_200_megapixel_photo_and_a_panorama_pass_and_a_larger_one_is_never_decoded(monkeypatch):
    monkeypatch.setattr(JpegImagePlugin.JpegImageFile, "load", lambda self: pytest.fail("decoded"))
    for size in [(16384, 12288), (23000, 11500), (65000, 4000)]:
        assert image_size(jpeg_header_of(*size)) == size
    for size in [(20000, 20000), (65000, 65000)]:
        with pytest.raises(BadRow, match="more than 270,000,000 pixels"):
            load_image(jpeg_header_of(*size))


def test_a_file_that_is_too_large_is_refused_by_its_stated_size(monkeypatch, web):
    monkeypatch.setattr("vlm_rl.data.references.MAX_BYTES", 99)
    web.replies["/a.png"] = ["cut"]  # announces 100 bytes, and sends none
    with pytest.raises(BadRow, match="larger than"):
        read_image_bytes(f"{web.url}/a.png")
    assert web.hits["/a.png"] == 1


def test_a_download_outlasts_passing_faults(web):
    web.replies["/a%20b.png"] = [503, "cut", encoded(noise())]
    assert load_image("a b.png", web.url).tobytes() == noise().tobytes()


@pytest.mark.parametrize(("reply", "requests"), [(404, 1), (403, 1), (429, 3), (500, 3)])
def test_retries_are_bounded_and_only_for_faults_that_may_pass(web, reply, requests):
    web.replies["/a.png"] = [reply]
    with pytest.raises(BadRow, match=r"/a\.png"):
        load_image(f"{web.url}/a.png")
    assert web.hits["/a.png"] == requests


def test_a_silent_server_times_out(web, monkeypatch):
    monkeypatch.setattr("vlm_rl.data.references.HTTP_TIMEOUT", 0.05)
    web.replies["/a.png"] = ["stall"]
    with pytest.raises(BadRow, match="timed out"):
        load_image(f"{web.url}/a.png")
