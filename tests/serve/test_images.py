"""Uploads as cameras, phones and editors write them."""

import numpy as np
import pytest
from PIL import ExifTags, Image
from served import file_of, picture

from hotplate.serve.errors import ApiError
from hotplate.serve.images import nearest_size, read_canvas

PICTURE = picture(96, 64)
GREY = PICTURE.convert("L")
PALETTE = PICTURE.quantize()
LEFT = Image.new("L", PICTURE.size)
LEFT.paste(255, (0, 0, 48, 64))
ON_ITS_SIDE = Image.Exif()
ON_ITS_SIDE[ExifTags.Base.Orientation] = 6


def read(image, mask=None):
    return read_canvas(image, mask, max_pixels=100_000)


def cut_out(image):
    image = image.copy()
    image.putalpha(LEFT.point(lambda value: 255 - value))
    return image


def is_near(image, wanted):
    return np.abs(np.asarray(image, int) - np.asarray(wanted, int)).mean() < 6


UPLOADS = {
    "jpeg": (file_of(PICTURE, "jpeg", progressive=True), PICTURE),
    "webp": (file_of(PICTURE, "webp"), PICTURE),
    "cmyk": (file_of(PICTURE.convert("CMYK"), "jpeg"), PICTURE),
    "palette": (file_of(PALETTE), PALETTE),
    "opaque alpha": (file_of(PICTURE.convert("RGBA")), PICTURE),
    "two views": (file_of(PICTURE, "mpo", save_all=True, append_images=[GREY]), PICTURE),
    "rotated": (file_of(PICTURE.rotate(90, expand=True), "jpeg", exif=ON_ITS_SIDE), PICTURE),
    "png with bad exif": (file_of(PICTURE, exif=b"Exif\0\0not a table"), PICTURE),
    "webp with bad exif": (file_of(PICTURE, "webp", exif=b"Exif\0\0not a table"), PICTURE),
    "grey": (file_of(GREY), GREY),
    "16 bits": (file_of(Image.fromarray(np.asarray(GREY, np.uint16) * 257)), GREY),
}
MASKS = {
    "alpha": file_of(cut_out(PICTURE)),
    "grey with alpha": file_of(cut_out(GREY)),
    "palette": file_of(LEFT.convert("P"), transparency=255),
    "webp": file_of(cut_out(PICTURE), "webp"),
    "white on black": file_of(LEFT, "jpeg"),
    "white on black with alpha": file_of(LEFT.convert("RGBA")),
    "one bit": file_of(LEFT.convert("1")),
    "larger": file_of(LEFT.resize((300, 200))),
    "rotated": file_of(LEFT.rotate(90, expand=True), exif=ON_ITS_SIDE),
}


@pytest.mark.parametrize("kind", UPLOADS)
def test_uploads(kind):
    file, wanted = UPLOADS[kind]
    canvas = read(file)
    assert canvas.mask is None
    assert is_near(canvas.image, wanted.convert("RGB"))


@pytest.mark.parametrize("kind", MASKS)
def test_masks(kind):
    assert is_near(read(file_of(PICTURE), MASKS[kind]).fitted(PICTURE.size).mask, LEFT)


def test_an_images_own_transparency_is_its_mask_and_is_cropped_with_it():
    canvas = read(file_of(cut_out(PICTURE))).fitted((64, 64))
    assert is_near(canvas.mask, LEFT.crop((16, 0, 80, 64)))
    assert canvas.image.getpixel((0, 0)) == (255, 255, 255)
    assert canvas.image.getpixel((63, 0)) == PICTURE.getpixel((79, 0))


@pytest.mark.parametrize(
    ("image", "mask", "words"),
    [
        (b"", None, "image is damaged"),
        (file_of(PICTURE)[:200], None, "image is damaged"),
        (file_of(PICTURE, "tiff"), None, "PNG, JPEG or WebP"),
        (file_of(PICTURE), file_of(Image.new("L", (96, 64))), "nothing to paint"),
        (file_of(PICTURE), file_of(PICTURE), "nothing to paint"),
        (file_of(PICTURE), file_of(LEFT.resize((64, 64))), "64x64 and the image 96x64"),
    ],
    ids=["empty", "cut", "tiff", "black mask", "photo as mask", "other shape"],
)
def test_refusals(image, mask, words):
    with pytest.raises(ApiError, match=words):
        read(image, mask)


@pytest.mark.parametrize(
    ("size", "wanted"),
    [
        ((1024, 1024), (1024, 1024)),
        ((4032, 3024), (1168, 880)),
        ((333, 517), (320, 512)),
        ((1, 1), (64, 64)),
        ((2000, 3), (26432, 32)),
    ],
)
def test_any_size_gets_one_that_a_model_can_draw(size, wanted):
    assert nearest_size(size, 16, 1024 * 1024) == wanted
