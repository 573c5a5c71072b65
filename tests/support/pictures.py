"""Image files as people have them."""

import struct
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(256, size=shape, dtype=np.uint8)


def save_bgr(path, pixels, **options):
    """`pixels` is (3, H, W)."""
    Image.fromarray(np.moveaxis(pixels[::-1], 0, 2)).save(path, **options)


def with_opencv(function, pixels, *arguments, **options):
    """Calls a function that takes and gives (H, W, C) on `pixels` of shape (C, H, W)."""
    result = function(np.ascontiguousarray(np.moveaxis(pixels, 0, 2)), *arguments, **options)
    return np.moveaxis(np.atleast_3d(result), 2, 0)


def write_list(count, shape=(3, 6, 8)):
    """list.txt and its PNG files, in which image n has label n. Returns the pixels."""
    images = noise(count, *shape)
    for number, image in enumerate(images):
        save_bgr(f"{number}.png", image)
    Path("list.txt").write_text("".join(f"{n}.png {n}\n" for n in range(count)))
    return images


def write_every_kind():
    """Returns the names. Those of JPEG files end in .jpg."""
    rgba = Image.fromarray(noise(23, 31, 4))
    rgb, gray = rgba.convert("RGB"), rgba.convert("L")
    deep = Image.fromarray(noise(23, 62).view("<u2"))
    cmyk = Image.frombytes("CMYK", rgba.size, rgba.tobytes())
    srgb, gamma = PngImagePlugin.PngInfo(), PngImagePlugin.PngInfo()
    srgb.add(b"sRGB", b"\0")
    gamma.add(b"gAMA", struct.pack(">I", 55556))
    files = {
        **{f"rgb.{kind}": (rgb, {}) for kind in ("png", "bmp", "ppm", "tif")},
        **{f"gray.{kind}": (gray, {}) for kind in ("png", "bmp", "pgm", "tif", "jpg")},
        **{f"palette.{kind}": (rgb.quantize(50), {}) for kind in ("png", "bmp", "tif")},
        **{f"alpha.{kind}": (rgba, {}) for kind in ("png", "tif")},
        **{f"deep.{kind}": (deep, {}) for kind in ("png", "pgm", "tif")},
        **{f"cmyk.{kind}": (cmyk, {}) for kind in ("jpg", "tif")},
        "bits.png": (gray.convert("1"), {}),
        "gray_alpha.png": (rgba.convert("LA"), {}),
        "palette_alpha.png": (rgb.quantize(50), {"transparency": 3}),
        "srgb.png": (rgb, {"pnginfo": srgb}),
        "gamma.png": (rgb, {"pnginfo": gamma}),
        # With subsampled colour, JPEG libraries disagree among themselves.
        "rgb.jpg": (rgb, {"subsampling": 0}),
        "progressive.jpg": (rgb, {"subsampling": 0, "progressive": True}),
    }
    for orientation in range(2, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        files[f"turned{orientation}.jpg"] = rgb, {"subsampling": 0, "exif": exif}
    for name, (image, options) in files.items():
        image.save(name, **options)
    return list(files)
