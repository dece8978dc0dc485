"""Read pix2pix's aligned format, in which each file has two images side by side."""

import os
from pathlib import Path
from typing import Any, Literal

from ganeval.images.model_inputs import convert_input
from ganeval.images.pil_images import decode_channels
from ganeval.samples import Sample
from ganeval.sources.directories import ImageDirectory
from ganeval.sources.image_files import decode_file


class SideBySideImages:
    """The (input, target) halves of each file in `root`."""

    def __init__(self, root: Path, is_input_left: bool) -> None:
        self.root = root
        self.names = ImageDirectory(root).names
        self.is_input_left = is_input_left

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        path = self.root / self.names[index]
        sample = Sample(index)
        decoded = decode_file(path, sample, decode_channels)
        if sample.status == "unreadable":
            return path, path  # The consumer reports it like any other unreadable file.
        image = convert_input(decoded)
        width = image.shape[-1]
        if width % 2:
            raise ValueError(f"A side-by-side image must have an even width, got {width} in {self.names[index]}.")
        left, right = image.chunk(2, dim=-1)
        return (left, right) if self.is_input_left else (right, left)


def split_side_by_side(directory: str | os.PathLike[str], direction: Literal["AtoB", "BtoA"]) -> SideBySideImages:
    """Read pix2pix's side-by-side files as pairs, for the `inputs` parameter of any source.

    Args:
        directory: A directory in which each image has A in its left half and B in its right half.
        direction: "AtoB" if the left half is the input and the right half is the target, or "BtoA" for the reverse.

    Returns:
        A dataset of (input, target) pairs, which is paired with a directory of outputs by file stem.

    Raises:
        FileNotFoundError: If `directory` does not exist.
        ValueError: If `direction` is invalid, or `directory` has no images.
    """
    if direction not in ("AtoB", "BtoA"):
        raise ValueError(f"direction must be 'AtoB' or 'BtoA', got {direction!r}.")
    return SideBySideImages(Path(directory).expanduser(), is_input_left=direction == "AtoB")
