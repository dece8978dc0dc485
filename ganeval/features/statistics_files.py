"""Read and write FID's reference statistics: the .npz files with `mu` and `sigma` that other tools use."""

import hashlib
import io
import json
import os
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ganeval.features.distances import Gaussian
from ganeval.runtime.serialization import check_header, create_header, write_atomically
from ganeval.sources.directories import IMAGE_ARRAY_KEYS, measure_array_bytes
from ganeval.sources.file_listing import check_limit

FILE_TYPE = "statistics"
MAX_ARRAY_BYTES = 2**29  # The covariance of 8,192 features.
COVARIANCE_TOLERANCE = 1e-3  # Relative. Some tools store float32, whose rounding gives small negative eigenvalues.


class ReferenceStatistics(NamedTuple):
    """The Gaussian of a set of real images. Another tool's file records neither the count nor the network."""

    gaussian: Gaussian
    content_hash: str
    image_count: int | None = None
    weights_hash: str | None = None


def is_statistics_file(path: Any) -> bool:
    """Return whether `path` is a .npz file with `mu` or `sigma`, and without images."""
    if not isinstance(path, str | os.PathLike):
        return False
    keys = _list_array_keys(Path(path).expanduser())
    return bool(keys & {"mu", "sigma"}) and keys.isdisjoint(IMAGE_ARRAY_KEYS)


def warn_of_unused_statistics(path: Any) -> None:
    """Warn of a file like guided-diffusion's reference batches, whose statistics cover more than its images."""
    if isinstance(path, str | os.PathLike) and _list_array_keys(Path(path).expanduser()) >= {"mu", "sigma"}:
        warnings.warn(
            f"{path} contains images, which are used, and also mu and sigma, which are not. To use those, copy them "
            "to a new file with numpy.savez.",
            stacklevel=3,
        )


def _list_array_keys(path: Path) -> set[str]:
    if path.suffix.lower() != ".npz" or not zipfile.is_zipfile(path):
        return set()
    with zipfile.ZipFile(path) as archive:
        return {name.removesuffix(".npy") for name in archive.namelist()}


def load_statistics(path: Path) -> ReferenceStatistics:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            mean = _read_array(arrays, "mu")
            covariance = _read_array(arrays, "sigma")
            header = json.loads(str(_read_array(arrays, "ganeval"))) if "ganeval" in arrays else None
        gaussian = _create_gaussian(mean, covariance)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} is not a valid statistics file: {error}") from error

    if header is None:
        return ReferenceStatistics(gaussian, hashlib.sha256(mean.tobytes() + covariance.tobytes()).hexdigest()[:12])
    check_header(header, FILE_TYPE, path)
    return ReferenceStatistics(gaussian, header["real digest"], header["real images"], header["network"])


def _read_array(arrays: Any, key: str) -> np.ndarray:
    if key not in arrays:
        raise ValueError(f"expected an array named {key!r}, got {arrays.files}.")
    check_limit(f"the array {key!r}", measure_array_bytes(arrays.zip, key), "bytes", MAX_ARRAY_BYTES)
    return np.asarray(arrays[key])


def _create_gaussian(mean: np.ndarray, covariance: np.ndarray) -> Gaussian:
    if mean.ndim != 1 or not mean.size or covariance.shape != (mean.size, mean.size):
        raise ValueError(f"mu and sigma must have the shapes (D,) and (D, D), got {mean.shape} and {covariance.shape}.")
    for key, array in (("mu", mean), ("sigma", covariance)):
        if array.dtype.kind != "f":
            raise ValueError(f"{key} must have a floating-point dtype, got {array.dtype}.")
        if not np.isfinite(array).all():
            raise ValueError(f"{key} must be finite, got {array[~np.isfinite(array)][0]}.")

    covariance = covariance.astype(np.float64)
    gaussian = Gaussian.from_moments(torch.from_numpy(mean.astype(np.float64)), torch.from_numpy(covariance))
    error = np.abs(gaussian.compute_covariance().numpy() - covariance).max()
    if error > COVARIANCE_TOLERANCE * np.abs(covariance).max():
        raise ValueError(
            f"sigma must be symmetric and positive semi-definite, got entries that are off by {error:.3g}."
        )
    return gaussian


def check_statistics_destination(path: Path) -> None:
    """Raise unless `path` is a new .npz file or holds earlier statistics. Images are often stored in .npz files."""
    if path.suffix.lower() != ".npz":
        raise ValueError(f"The path of a statistics file must end in .npz, got {path}.")
    if path.exists() and not is_statistics_file(path):
        raise FileExistsError(f"{path} is not a statistics file, and was not overwritten. Choose another path.")


def save_statistics(path: Path, statistics: ReferenceStatistics) -> None:
    header = create_header(FILE_TYPE) | {
        "network": statistics.weights_hash,
        "real images": statistics.image_count,
        "real digest": statistics.content_hash,
    }
    buffer = io.BytesIO()
    np.savez(
        buffer,
        mu=statistics.gaussian.mean.numpy(),
        sigma=statistics.gaussian.compute_covariance().numpy(),
        ganeval=json.dumps(header),  # A string array needs no pickle, so tools that load every array accept it.
    )
    write_atomically(path, buffer.getvalue())
