"""Convert PIL images to tensors: upright, in sRGB, and with transparency composited on white."""

import io
import struct
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from PIL import ExifTags, Image, ImageCms
from torch import Tensor

MAX_PIXELS = 8192 * 8192
UINT16_MAX = 2**16 - 1
TIFF_UNSIGNED_FORMAT = (1,)

TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
EXIF_PREFIX = b"Exif\0\0"
EXIF_ENTRY_BYTES = 12
FORMAT_BY_FIELD_TYPE = {1: "B", 3: "H", 4: "I", 8: "h", 9: "i"}  # TIFF's integer types, as struct formats.

GREY_MODES = ("1", "L", "LA")
# Vendors' sRGB profiles differ from LittleCMS's by rounding. Within this many 8-bit levels, a profile is sRGB.
MAX_SRGB_DIFFERENCE = 2


@dataclass(frozen=True)
class HighDepthImage:
    """An upright image with more than 8 bits per channel, before `value_range` maps it to uint8."""

    values: np.ndarray  # H×W×1 or H×W×3.
    alpha: np.ndarray | None  # uint8, H×W.
    icc_profile: bytes | None

    def convert_quantised(self, quantised: Tensor) -> Tensor:
        """Apply the profile and the alpha channel to `quantised`, the uint8 3×H×W form of `values`."""
        if self.alpha is None and self.icc_profile is None:
            return quantised
        is_grey = self.values.shape[2] == 1
        pixels = quantised[0] if is_grey else quantised.permute(1, 2, 0)
        image = Image.fromarray(pixels.numpy())
        if self.alpha is not None:
            image.putalpha(Image.fromarray(self.alpha))
        return _convert_8_bit(image, self.icc_profile)


def check_pixel_count(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"The image size {width}×{height} is over the limit of {MAX_PIXELS:,} pixels per image.")


def decode_pil(image: Image.Image) -> Tensor | HighDepthImage:
    """Return uint8 RGB, 3×H×W, unless the image has more than 8 bits per channel."""
    check_pixel_count(*image.size)
    upright = apply_orientation(image)
    if not _is_high_depth(image):
        return _convert_8_bit(upright, image.info.get("icc_profile"))

    values = np.asarray(upright)
    if _is_uint32_tiff(image):  # Pillow stores the bits as int32.
        values = values.view(np.uint32).astype(np.int64)
    return build_high_depth_image(values[..., None], image)


def decode_channels(image: Image.Image) -> Tensor | HighDepthImage:
    """Decode as `decode_pil` does, but keep a grey image's single channel, and append alpha as a channel."""
    if _is_high_depth(image):
        return decode_pil(image)
    check_pixel_count(*image.size)
    upright = apply_orientation(image)
    is_grey = image.mode in GREY_MODES
    srgb = convert_to_srgb(upright.convert("L") if is_grey else upright, image.info.get("icc_profile"))
    channels = np.array(srgb)[..., : 1 if is_grey else 3]
    if "A" in image.getbands() and image.mode != "LAB":
        channels = np.dstack([channels, np.asarray(upright.getchannel("A"))])
    return torch.from_numpy(channels).permute(2, 0, 1)


def _is_high_depth(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def build_high_depth_image(values: np.ndarray, image: Image.Image) -> HighDepthImage:
    """Combine H×W×C `values` with the metadata of `image`. If C is 2 or 4, the last channel is 16-bit alpha."""
    alpha = None
    if values.shape[2] in (2, 4):
        alpha = (values[..., -1] >> 8).astype(np.uint8)
        values = values[..., :-1]
    elif "transparency" in image.info:
        is_opaque = (values != image.info["transparency"]).any(axis=2)
        alpha = is_opaque.astype(np.uint8) * 255
    return HighDepthImage(values, alpha, image.info.get("icc_profile"))


def _is_uint32_tiff(image: Image.Image) -> bool:
    tags = getattr(image, "tag_v2", None)
    if image.mode != "I" or tags is None:
        return False
    return bool(tags.get(ExifTags.Base.SampleFormat, TIFF_UNSIGNED_FORMAT) == TIFF_UNSIGNED_FORMAT)


def _convert_8_bit(image: Image.Image, icc_profile: bytes | None) -> Tensor:
    if image.has_transparency_data:
        with_alpha = image.convert("RGBA")
        colour = with_alpha.convert("L") if image.mode in ("L", "LA") else with_alpha
        srgb = Image.new("RGB", image.size, "white")
        srgb.paste(convert_to_srgb(colour, icc_profile), mask=with_alpha)
    else:
        srgb = convert_to_srgb(image, icc_profile)
    return torch.from_numpy(np.array(srgb)).permute(2, 0, 1)


def apply_orientation(image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation, even if the rest of the EXIF data is malformed.

    Unlike `ImageOps.exif_transpose`, this does not serialise the other tags again, which fails on a mistyped tag.
    """
    image.load()  # Loading a TIFF applies its orientation and removes the tag.
    method = TRANSPOSE_BY_ORIENTATION.get(_read_orientation(image))
    return image if method is None else image.transpose(method)


def _read_orientation(image: Image.Image) -> int:
    with suppress(Exception):  # Pillow's EXIF parser raises many types.
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        if isinstance(orientation, int):
            return orientation

    # Pillow stops at the first entry with an invalid offset, which may precede an intact orientation.
    exif = image.info.get("exif")
    if isinstance(exif, bytes):
        with suppress(struct.error, KeyError):
            return _parse_orientation(exif.removeprefix(EXIF_PREFIX))
    return 1


def _parse_orientation(exif: bytes) -> int:
    """Scan the first image file directory, without following any entry's offset."""
    byte_order = {b"II": "<", b"MM": ">"}[exif[:2]]
    (directory_offset,) = struct.unpack_from(f"{byte_order}I", exif, 4)
    (entry_count,) = struct.unpack_from(f"{byte_order}H", exif, directory_offset)
    for entry_index in range(entry_count):
        entry_offset = directory_offset + 2 + entry_index * EXIF_ENTRY_BYTES
        tag, field_type, _value_count, value = struct.unpack_from(f"{byte_order}HHI4s", exif, entry_offset)
        if tag == ExifTags.Base.Orientation:
            return int(struct.unpack_from(byte_order + FORMAT_BY_FIELD_TYPE[field_type], value)[0])
    return 1


def convert_to_srgb(image: Image.Image, icc_profile: object) -> Image.Image:
    """Convert to sRGB without alpha. An ICC profile that is corrupt, or is for another colour space, is ignored."""
    transform = _build_transform(icc_profile, image.mode) if isinstance(icc_profile, bytes) else None
    if transform is None:
        return image if image.mode == "RGB" else image.convert("RGB")
    return transform.apply(image.convert(transform.input_mode))


@lru_cache(maxsize=8)
def _build_transform(icc_profile: bytes, image_mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None if the profile is unusable for `image_mode`, or is equivalent to sRGB."""
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        input_mode = _select_input_mode(profile.profile.xcolor_space.strip(), image_mode)
        if input_mode is None:
            return None
        transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), input_mode, "RGB")
    except (OSError, ValueError, ImageCms.PyCMSError):
        return None
    return None if _is_identity(transform) else transform


def _select_input_mode(colour_space: str, image_mode: str) -> str | None:
    if image_mode == "CMYK":
        return "CMYK" if colour_space == "CMYK" else None
    if colour_space == "GRAY" and image_mode in GREY_MODES:
        return "L"
    return "RGB" if colour_space == "RGB" else None


def _is_identity(transform: ImageCms.ImageCmsTransform) -> bool:
    """Test the transform on a lattice of colours, since a profile's description does not determine its curves."""
    if transform.input_mode == "CMYK":
        return False
    levels = np.arange(0, 256, 17, dtype=np.uint8)
    lattice = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(64, 64, 3)
    test_image = Image.fromarray(lattice).convert(transform.input_mode)
    expected = np.asarray(test_image.convert("RGB"), dtype=int)
    actual = np.asarray(transform.apply(test_image), dtype=int)
    return bool(np.abs(actual - expected).max() <= MAX_SRGB_DIFFERENCE)
