"""Read and decode image files: on disk, in a zip archive, or as encoded bytes."""

import hashlib
import io
import json
import math
import os
import re
import shutil
import zipfile
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import torch
from PIL import Image, UnidentifiedImageError
from torch import Tensor

from ganeval.images.conversion import BLACK_NOTE, QuantisedBatch, to_batch
from ganeval.images.pil_images import HighDepthImage, check_pixel_count, decode_pil
from ganeval.images.value_ranges import ValueRange
from ganeval.samples import Sample
from ganeval.sources import png_chunks
from ganeval.sources.colour_16_bit import decode_16_bit_colour, is_16_bit_colour
from ganeval.sources.file_listing import CAMERA_RAW_SUFFIXES, check_limit, get_suffix

EncodedImage = Path | zipfile.Path | bytes
PilDecoder = Callable[[Image.Image], Tensor | HighDepthImage]

DECODER_VERSION = 2  # Part of every file hash. Increment it when the same file decodes to different pixels.
MAX_ZIP_MEMBER_BYTES = 256 * 2**20  # An uncompressed 8-bit RGB image of MAX_PIXELS has 192 MiB.
READ_BLOCK_BYTES = 2**20
READER_THREAD_COUNT = min(8, os.cpu_count() or 1)
JPEG_SIGNATURE = b"\xff\xd8"
JPEG_EXIF_SEGMENT = re.compile(rb"\xff\xe1(?P<length>..)Exif\x00\x00", re.DOTALL)
PNG_KEY = "ganeval"  # The text chunk in which `ganeval generate` records a sample's status.
ORIENTATION_KEYWORDS = ("Raw profile type exif", "XML:com.adobe.xmp")  # Text chunks that Pillow's getexif parses.
HEADER_BYTES = 132
# For formats that need a Pillow plugin, by suffix: the format's name, and a pattern for the start of a file.
PLUGIN_FORMATS = {
    ".heic": ("HEIC", rb".{4}ftyp(hei[cmsx]|hev[cx]|m[is]f1)"),
    ".avif": ("AVIF", rb".{4}ftypavi[fs]"),
    ".jxl": ("JPEG XL (JXL)", rb"\xff\x0a|.{4}JXL "),
    ".exr": ("OpenEXR", rb"\x76\x2f\x31\x01"),
    ".dcm": ("DICOM", rb".{128}DICM"),
}


def _open_stream(encoded: EncodedImage) -> IO[bytes]:
    """Open a file for sequential reading. A zip member's size is checked before anything is decompressed."""
    if isinstance(encoded, bytes):
        return io.BytesIO(encoded)
    if isinstance(encoded, zipfile.Path):
        byte_count = encoded.root.getinfo(encoded.at).file_size
        check_limit("The decompressed zip member", byte_count, "bytes", MAX_ZIP_MEMBER_BYTES, "Extract the archive.")
    return encoded.open("rb")


def _open_seekable(encoded: EncodedImage) -> IO[bytes]:
    """Open a file for random access. A zip member is buffered, since each backward seek would decompress it again."""
    if not isinstance(encoded, zipfile.Path):
        return _open_stream(encoded)
    buffer = io.BytesIO()
    with _open_stream(encoded) as member:
        shutil.copyfileobj(member, buffer)  # It reads in blocks, so a false size in the header cannot exhaust memory.
    buffer.seek(0)
    return buffer


def _open_image(file: IO[bytes]) -> Image.Image:
    """Open an image. Pillow rejects a JPEG with an invalid resolution tag, so a retry hides the EXIF segment."""
    try:
        return Image.open(file)
    except Exception:  # The EXIF parser raises many exception types.
        file.seek(0)
        if file.read(len(JPEG_SIGNATURE)) != JPEG_SIGNATURE:
            raise
        content = bytearray(JPEG_SIGNATURE + file.read(MAX_ZIP_MEMBER_BYTES))
        segment = JPEG_EXIF_SEGMENT.search(content)
        if segment is None:
            raise

    exif_start = segment.end("length")
    exif_end = segment.start("length") + int.from_bytes(segment["length"], "big")
    exif = bytes(content[exif_start:exif_end])
    content[exif_start] = 0  # Pillow skips a segment with an unknown identifier.
    image = Image.open(io.BytesIO(content))
    image.info["exif"] = exif
    return image


def read_png_text(path: Path | zipfile.Path) -> dict[str, str]:
    """Return a PNG's text chunks by keyword, or {} for another format or a damaged file."""
    try:
        with _open_seekable(path) as file:
            chunks = png_chunks.list_chunks(file)
            if any(chunk.is_truncated for chunk in chunks):
                return {}
            return png_chunks.read_text_chunks(file, chunks)
    except Exception:  # Each of zipfile's decompressors has a different exception type. Decoding reports the cause.
        return {}


def read_pixel_count(encoded: EncodedImage) -> int:
    """Return width × height from the header alone, or 0 if the file cannot be decoded."""
    try:
        with _open_stream(encoded) as file:
            width, height = png_chunks.read_size(file) or _open_image(file).size
        check_pixel_count(width, height)
    except Exception:  # Pillow's plugins raise many exception types. Decoding reports the cause.
        return 0
    return width * height


def count_image_pixels(image: Any) -> int:
    """Return the height × width of a file, a PIL image, an array or a tensor, without decoding it."""
    if isinstance(image, Image.Image):
        return image.width * image.height
    if (encoded := find_encoded_image(image)) is not None:
        return read_pixel_count(encoded)
    # The channel dimension, whether first or last, is the only one with at most 4 elements.
    return math.prod(length for length in getattr(image, "shape", ()) if length > 4)


def hash_file(encoded: EncodedImage) -> bytes | None:
    """Return the SHA-256 digest of the content, or None if it cannot be read."""
    digest = hashlib.sha256()
    try:
        with _open_stream(encoded) as file:
            while block := file.read(READ_BLOCK_BYTES):
                digest.update(block)
    except Exception:  # See read_png_text.
        return None
    return digest.digest()


def decode_batch(
    images: Sequence[Any], samples: list[Sample], value_range: ValueRange | None, *, black_is_diverged: bool = False
) -> QuantisedBatch:
    """Convert `images` as `to_batch` does, after decoding any paths and encoded bytes on a thread pool."""
    decoded = []
    with ThreadPoolExecutor(READER_THREAD_COUNT) as pool:
        for image, sample in zip(images, samples, strict=True):
            encoded = find_encoded_image(image)
            decoded.append(image if encoded is None else pool.submit(decode_file, encoded, sample))
    decoded = [image.result() if isinstance(image, Future) else image for image in decoded]
    return to_batch(decoded, samples, value_range, live=False, black_is_diverged=black_is_diverged)


def find_encoded_image(image: Any) -> EncodedImage | None:
    if isinstance(image, EncodedImage):
        return image
    if isinstance(image, str | os.PathLike):
        return Path(image)
    # Loading such a PIL image would discard the low 8 bits, so its file is decoded instead.
    if isinstance(image, Image.Image) and is_16_bit_colour(image) and getattr(image, "filename", None):
        return Path(os.fsdecode(image.filename))  # type: ignore[attr-defined]
    return None


def create_placeholder_image() -> Tensor:
    """Return the image of an unreadable sample."""
    return torch.zeros(3, 8, 8, dtype=torch.uint8, device="cpu")


def decode_file(encoded: EncodedImage, sample: Sample, decode: PilDecoder = decode_pil) -> Tensor | HighDepthImage:
    """Decode a file, and set `sample.status` from it. For an unreadable file, return a placeholder image."""
    try:
        if _get_file_suffix(encoded) in CAMERA_RAW_SUFFIXES:  # Pillow would decode only its TIFF thumbnail.
            raise UnidentifiedImageError
        with _open_seekable(encoded) as file:
            pixels, generation_record = _decode_stream(file, decode)
    except Exception as error:  # Pillow's decoders raise many exception types.
        sample.status = "unreadable"
        sample.note = _format_error_note(error, encoded)
        return create_placeholder_image()

    if generation_record is not None:
        with suppress(ValueError, KeyError, TypeError):  # The pixels are usable without a valid record.
            _apply_generation_record(json.loads(generation_record), pixels, sample)
    return pixels


def _decode_stream(file: IO[bytes], decode: PilDecoder) -> tuple[Tensor | HighDepthImage, str | None]:
    """Return the pixels, and the text of the PNG_KEY chunk if there is one."""
    texts = {}
    metadata: dict[str, Any] = {}
    if chunks := png_chunks.list_chunks(file):
        texts = png_chunks.read_text_chunks(file, chunks, (PNG_KEY, *ORIENTATION_KEYWORDS))
        metadata = {**texts, **png_chunks.read_binary_metadata(file, chunks)}
        file = io.BytesIO(png_chunks.strip_metadata(file, chunks))

    def open_with_metadata() -> Image.Image:
        image = _open_image(file)
        image.info.update(metadata.items())
        return image

    with open_with_metadata() as image:
        check_pixel_count(*image.size)
        pixels = decode_16_bit_colour(open_with_metadata) if is_16_bit_colour(image) else decode(image)
    return pixels, texts.get(PNG_KEY)


def _apply_generation_record(record: dict[str, Any], pixels: Tensor | HighDepthImage, sample: Sample) -> None:
    sample.encoded_length = record["read"]
    if record["diverged"]:
        sample.status = "diverged"
        sample.note = "NaN or black when it was generated"
    elif isinstance(pixels, Tensor) and pixels.max() == 0:  # A safety checker replaced it.
        sample.status = "blank"
        sample.note = BLACK_NOTE


def _get_file_suffix(encoded: EncodedImage) -> str:
    return "" if isinstance(encoded, bytes) else get_suffix(encoded.name)


def _identify_unsupported_format(header: bytes, suffix: str) -> str | None:
    """Return the format's name, or None if Pillow supports it. `header` takes precedence over `suffix`."""
    if suffix in CAMERA_RAW_SUFFIXES:
        return f"Camera RAW ({suffix[1:].upper()})"
    for format_suffix, (_, pattern) in PLUGIN_FORMATS.items():
        if re.match(pattern, header, re.DOTALL):
            suffix = format_suffix
            break
    if not suffix or suffix in Image.registered_extensions():
        return None
    return PLUGIN_FORMATS[suffix][0] if suffix in PLUGIN_FORMATS else suffix[1:].upper()


def _format_error_note(error: Exception, encoded: EncodedImage) -> str:
    """Format a sample's note. Users share reports, so it has no absolute path and no object address."""
    with suppress(Exception), _open_stream(encoded) as file:
        if image_format := _identify_unsupported_format(file.read(HEADER_BYTES), _get_file_suffix(encoded)):
            return f"{image_format} files cannot be decoded. Convert the file to PNG, JPEG or TIFF."

    if isinstance(error, UnidentifiedImageError):
        message = "The file is damaged, or is not an image."
    elif isinstance(error, OSError) and error.strerror:
        message = error.strerror
    else:
        message = re.sub(r"<[^<>]*( at 0x| name=)[^<>]*>", "the file", str(error))
    return f"{type(error).__name__}: {message}"
