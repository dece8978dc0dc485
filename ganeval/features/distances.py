"""Distances between two sets of N×D features, following torch-fidelity's conventions."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

KID_SUBSET_COUNT = 100
KID_SUBSET_SIZE = 1000
KID_SEED = 2020  # torch-fidelity's seed, so that the subsets are the same.
NEIGHBOUR_COUNT = 3
ROW_CHUNK_SIZE = 2048


class Gaussian(NamedTuple):
    """The mean of a set of features, and a factor R of their covariance RᵀR, which is smaller than it when N < D."""

    mean: Tensor
    covariance_factor: Tensor

    @classmethod
    def from_features(cls, features: Tensor) -> "Gaussian":
        features = features.double()
        mean = features.mean(0)
        return cls(mean, torch.linalg.qr(features - mean, mode="r").R / (len(features) - 1) ** 0.5)

    @classmethod
    def from_moments(cls, mean: Tensor, covariance: Tensor) -> "Gaussian":
        eigenvalues, eigenvectors = torch.linalg.eigh(covariance)  # Cholesky would fail on a singular covariance.
        return cls(mean, (eigenvectors * eigenvalues.clamp(min=0).sqrt()).T)

    def compute_covariance(self) -> Tensor:
        return self.covariance_factor.T @ self.covariance_factor


def compute_frechet_distance(first: Gaussian, second: Gaussian) -> float:
    # This nuclear norm equals the trace of the square root of the covariances' product, without a matrix square root.
    cross_trace = torch.linalg.svdvals(first.covariance_factor @ second.covariance_factor.T).sum()
    trace_sum = first.covariance_factor.square().sum() + second.covariance_factor.square().sum()
    return float((first.mean - second.mean).square().sum() + trace_sum - 2 * cross_trace)


def compute_kernel_distance(generated: Tensor, real: Tensor, device: torch.device) -> tuple[float, float]:
    """Return the mean and the standard deviation over subsets of the unbiased squared MMD, with a cubic kernel."""
    subset_size = min(KID_SUBSET_SIZE, len(generated), len(real))
    rng = np.random.RandomState(KID_SEED)
    estimates = []
    for _ in range(KID_SUBSET_COUNT):
        generated_subset = generated[rng.choice(len(generated), subset_size, replace=False)].to(device)
        real_subset = real[rng.choice(len(real), subset_size, replace=False)].to(device)
        within_sets = _compute_off_diagonal_mean(generated_subset) + _compute_off_diagonal_mean(real_subset)
        between_sets = _compute_kernel(generated_subset, real_subset).mean()
        estimates.append(float(within_sets - 2 * between_sets))
    return float(np.mean(estimates)), float(np.std(estimates))


def _compute_kernel(first: Tensor, second: Tensor) -> Tensor:
    return ((first @ second.T).double() / first.shape[1] + 1) ** 3


def _compute_off_diagonal_mean(features: Tensor) -> Tensor:
    """Return the mean kernel value over the pairs of distinct rows."""
    pair_count = len(features) * (len(features) - 1)
    return _compute_kernel(features, features).fill_diagonal_(0).sum() / pair_count


class Manifold:
    """Kynkäänniemi et al.'s estimate of a set's support: a ball around each point, out to its third neighbour."""

    def __init__(self, features: Tensor, device: torch.device) -> None:
        self._points = features
        points = features.to(device)
        radii = []
        for chunk in points.split(ROW_CHUNK_SIZE):
            nearest_distances = torch.cdist(chunk, points).topk(NEIGHBOUR_COUNT + 1, largest=False).values
            radii.append(nearest_distances[:, -1])
        self._radii = torch.cat(radii).cpu()

    def compute_fraction_inside(self, features: Tensor, device: torch.device) -> float:
        points = self._points.to(device)
        radii = self._radii.to(device)
        is_inside = []
        for chunk in features.split(ROW_CHUNK_SIZE):
            is_inside.append((torch.cdist(chunk.to(device), points) <= radii).any(1))
        return float(torch.cat(is_inside).float().mean())
