"""A score term for small images whose features lie outside the principal subspace of the real images' features.

In a narrow domain, such as drawn shapes, a malformed object resembles none of the artifacts that the heads were trained
on. In a varied domain, such as CIFAR-10, real images have residuals as large as any sample's, so the term is 0.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ganeval.pd.patch_detector.calibration import Calibration


@dataclass(frozen=True)
class OutlierTerm:
    mean: Tensor  # D
    basis: Tensor  # subspace_rank×D, with orthonormal rows.
    tolerated_residual: Tensor  # A scalar. An image with a smaller residual is not affected.
    weight: Tensor  # A scalar.

    def compute_residuals(self, features: Tensor) -> Tensor:
        """Return the distance of each of N×D `features` from the subspace."""
        basis = self.basis.to(features.device)
        centred_features = features - self.mean.to(features.device)
        residuals: Tensor = (centred_features - centred_features @ basis.T @ basis).norm(dim=1)
        return residuals

    def compute_score_logits(self, features: Tensor, calibration: Calibration) -> Tensor:
        ratios = (self.compute_residuals(features) / float(self.tolerated_residual)).clamp(min=1)
        return (float(self.weight) * ratios.log()).clamp(max=calibration["max_outlier_contribution"])

    def tolerate_median(self, generated_features: Tensor) -> "OutlierTerm":
        """Ignore the residual that all samples share, which even imperceptible noise causes on clean drawings."""
        median_residual = self.compute_residuals(generated_features).median()
        return replace(self, tolerated_residual=self.tolerated_residual.maximum(median_residual))

    def state_dict(self) -> dict[str, Tensor]:
        return {"mean": self.mean, "basis": self.basis, "residual": self.tolerated_residual, "weight": self.weight}

    @classmethod
    def from_state_dict(cls, state: dict[str, Tensor]) -> "OutlierTerm":
        return cls(state["mean"], state["basis"], state["residual"], state["weight"])


def fit_outlier_term(real_features: Tensor, weight: float, calibration: Calibration) -> OutlierTerm | None:
    """Fit the subspace on half of the images, and the tolerance on the rest. Return None if the term does not apply."""
    rank = calibration["subspace_rank"]
    training_features = real_features[::2]
    if not weight or len(training_features) <= rank:
        return None
    mean = training_features.mean(0)
    basis = torch.linalg.svd(training_features - mean, full_matrices=False).Vh[:rank].contiguous()
    term = OutlierTerm(mean, basis, torch.zeros(()), torch.tensor(weight))
    held_out_residuals = term.compute_residuals(real_features[1::2])
    tolerated_residual = held_out_residuals.quantile(calibration["tolerated_quantile"]).clamp(min=1e-3)
    return replace(term, tolerated_residual=tolerated_residual)
