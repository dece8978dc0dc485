"""Interpret --inputs, --targets and --side-by-side."""

import hashlib
from argparse import Namespace
from pathlib import Path
from typing import Any

from ganeval.protocols import BaseSource
from ganeval.sources.image_files import hash_file
from ganeval.sources.pair_sets import PairSet
from ganeval.sources.paired_sources import pair_images
from ganeval.sources.side_by_side import split_side_by_side


def is_paired(args: Namespace) -> bool:
    if args.side_by_side and not args.inputs:
        raise ValueError("--side-by-side requires --inputs, the directory of the side-by-side files.")
    return bool(args.inputs or args.targets)


def open_inputs(args: Namespace) -> Any:
    """Return the `inputs` argument of a source."""
    return split_side_by_side(args.inputs, args.side_by_side) if args.side_by_side else args.inputs


def attach_pairs(args: Namespace, outputs: BaseSource) -> BaseSource:
    """Add any inputs and targets. They are listed at every call, since a trainer may write them with each step."""
    return pair_images(outputs, open_inputs(args), args.targets) if is_paired(args) else outputs


def hash_inputs(args: Namespace, pairs: PairSet) -> str:
    """Hash the names and the contents of the input files, but not the location of their directory."""
    path = Path(args.inputs).expanduser()
    if path.is_file():
        return (hash_file(path) or b"").hex()
    digest = hashlib.sha256()
    for name in pairs.list_input_names() or ():
        digest.update(repr((name, hash_file(path / name))).encode())
    return digest.hexdigest()
