"""The canvas of a logged image, and its grid of tiles. All lengths are in pixels."""

import functools
import math

from PIL import Image

from ganeval.images.transforms import encode_image, scale_size
from ganeval.reports.fonts import draw_text_line, measure_text_width, wrap_text
from ganeval.samples import Sample

CARD_WIDTH = 800
CARD_HEIGHT = 430
MAX_CARD_BYTES = 64_000
LINE_HEIGHT = 28
PADDING = 8
MAX_SMALL_IMAGE_SIZE = 64  # Images up to this size get more and smaller tiles.
MIN_TEXT_SCALE = 0.7  # Smaller text is illegible at half size.

TEXT_COLOUR = "#202020"
MUTED_COLOUR = "#606060"
ERROR_COLOUR = "#b3261e"


class Card:
    """An image with the aspect ratio of a TensorBoard card. TensorBoard shows it at half size, so its text is large."""

    def __init__(self, description: str) -> None:
        self.description = description
        self.image = Image.new("RGB", (CARD_WIDTH, CARD_HEIGHT), "white")

    def draw_text(
        self, left: float, top: float, text: str, colour: str = TEXT_COLOUR, *, width: float = 0, max_lines: int = 1
    ) -> float:
        """Draw text wrapped to `width`, by default up to the right margin, and return the top of the next line.

        If `max_lines` is 1, text that is slightly too wide is downscaled instead of truncated.
        """
        width = width or CARD_WIDTH - PADDING - left
        if max_lines == 1 and width < measure_text_width(text) <= width / MIN_TEXT_SCALE:
            self._draw_downscaled_line(left, top, text, colour, width)
            return top + LINE_HEIGHT
        for line in wrap_text(text, width, max_lines):
            draw_text_line(self.image, left, top, line, colour)
            top += LINE_HEIGHT
        return top

    def _draw_downscaled_line(self, left: float, top: float, text: str, colour: str, width: float) -> None:
        (line,) = wrap_text(text, width / MIN_TEXT_SCALE)
        line_image = Image.new("RGB", (math.ceil(measure_text_width(line)), LINE_HEIGHT), "white")
        draw_text_line(line_image, 0, 0, line, colour)
        line_image.thumbnail((int(width), LINE_HEIGHT), Image.Resampling.LANCZOS)
        self.image.paste(line_image, (round(left), round(top) + LINE_HEIGHT - line_image.height))

    @functools.cached_property
    def jpeg_bytes(self) -> bytes:
        """The finished card, at the highest quality that fits. As a PNG, a card of photos would take 500 kB."""
        for quality in (85, 70, 50, 25, 10):
            data = encode_image(self.image, "JPEG", quality=quality, subsampling=0 if quality > 70 else 2)
            if len(data) <= MAX_CARD_BYTES:
                break
        return data


def is_small(sample: Sample) -> bool:
    return max(sample.size) <= MAX_SMALL_IMAGE_SIZE


def compute_cell_origins(column_count: int, row_count: int, grid_height: int = CARD_HEIGHT) -> list[tuple[int, int]]:
    """Return (left, top) for each cell of a grid, in row-major order."""
    cell_width = CARD_WIDTH // column_count
    cell_height = grid_height // row_count
    return [(column * cell_width, row * cell_height) for row in range(row_count) for column in range(column_count)]


def resize_to_fit(image: Image.Image | None, max_width: int, max_height: int) -> Image.Image:
    """Resize with a fixed aspect ratio. Upscaling by 2 or more is nearest-neighbour, so that pixels stay sharp."""
    image = (image or Image.new("RGB", (8, 8))).convert("RGB")
    scale = min(max_width / image.width, max_height / image.height)
    height, width = scale_size((image.height, image.width), scale)
    resampling = Image.Resampling.NEAREST if width >= 2 * image.width else Image.Resampling.BICUBIC
    return image.resize((width, height), resampling)
