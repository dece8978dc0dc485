"""Train the pretrained patch detector that ships in the package, and print its cross-validated accuracy.

    python scripts/train_patch_detector.py ANNOTATED PHOTOS

docs/model_card.md describes the two directories. It takes about 15 minutes on one CPU core, and 17 GB of memory. The
result is deterministic for one type of CPU and one thread count.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import torch
from scipy.stats import mannwhitneyu
from torch import Tensor

from ganeval.models.defaults import DEFAULT_PATCH_NETWORK
from ganeval.models.dinov2 import get_patch_extractor
from ganeval.pd.patch_detector.calibration import INITIAL_CALIBRATION, Calibration
from ganeval.pd.patch_detector.calibration_fitting import (
    compute_photo_medians,
    compute_scores,
    fit_calibration,
    predict_held_out,
)
from ganeval.pd.patch_detector.heads import PatchHeads, ScaleHeads
from ganeval.pd.patch_detector.scoring import PatchScorer
from ganeval.pd.patch_detector.serialization import PRETRAINED_PATH, save_pretrained_scorer
from ganeval.pd.patch_detector.training import merge_fold_heads, train_fold_heads
from ganeval.pd.patch_detector.training_data import View, build_view, load_annotated_images, load_photos

# Each view's image size, and whether it is augmented. The first view of a scale serves for calibration and validation.
LARGE_VIEWS = ((224, False), (224, True), (128, True))
SMALL_VIEWS = ((32, False), (32, True), (64, True))


def compute_auroc(negatives: Tensor, positives: Tensor) -> float:
    return float(mannwhitneyu(positives, negatives).statistic) / len(negatives) / len(positives)


def print_cross_validation(fold_heads: Sequence[ScaleHeads], view: View, calibration: Calibration) -> None:
    annotated = predict_held_out(fold_heads, view.annotated)
    scores = compute_scores(annotated.outputs, calibration)
    photo_scores = compute_scores(predict_held_out(fold_heads, view.photos).outputs, calibration)
    has_boxes = view.annotated.coverage.amax((1, 2)) > 0
    maximum_indices = annotated.patch_logits.flatten(1).argmax(1, keepdim=True)
    pointing_accuracy = view.annotated.coverage.flatten(1).gather(1, maximum_indices)[has_boxes].mean()
    print(f"Pointing accuracy: {pointing_accuracy:.3f}")
    print(f"AUROC against clean samples: {compute_auroc(scores[~view.annotated.is_flawed], scores[has_boxes]):.3f}")
    print(f"AUROC against photos: {compute_auroc(photo_scores, scores[has_boxes]):.3f}")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("annotated", type=Path, help="generated images, with boxes in metadata.jsonl")
    parser.add_argument("photos", type=Path, help="real photos, as .jpg files")
    parser.add_argument("--out", type=Path, default=PRETRAINED_PATH)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--precision", choices=["auto", "float32"], default="auto")
    args = parser.parse_args()

    network = get_patch_extractor(DEFAULT_PATCH_NETWORK, args.precision)
    annotated = load_annotated_images(args.annotated)
    photos = load_photos(args.photos)
    torch.manual_seed(args.seed)
    large_views = [build_view(annotated, photos, size, network, augment=augment) for size, augment in LARGE_VIEWS]
    small_views = [build_view(annotated, photos, size, network, augment=augment) for size, augment in SMALL_VIEWS]

    large_heads = train_fold_heads(large_views, PatchHeads.large_hidden_width, args.precision)
    small_heads = train_fold_heads(small_views, PatchHeads.small_hidden_width, args.precision)

    # With equal medians on photos, one calibration record serves both scales.
    shifts = compute_photo_medians(large_heads, large_views[0]) - compute_photo_medians(small_heads, small_views[0])
    for scale_heads in small_heads:
        scale_heads.shift_outputs(shifts, INITIAL_CALIBRATION)
    calibration = fit_calibration(large_heads, large_views[0])
    print(json.dumps(calibration))
    print_cross_validation(large_heads, large_views[0], calibration)

    heads = PatchHeads(network.layer_width)
    heads.large = merge_fold_heads(large_heads)
    heads.small = merge_fold_heads(small_heads)
    save_pretrained_scorer(PatchScorer(network, heads, calibration, calibration["flag_threshold"]), args.out)


if __name__ == "__main__":
    main()
