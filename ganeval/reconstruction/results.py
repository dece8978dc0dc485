"""Build the `Result` of `ReconstructionError`: its scalars with their descriptions, galleries and summary."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, median
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ganeval.appearance.findings import MIN_IMAGE_COUNT
from ganeval.reconstruction.findings import diagnose_pairs
from ganeval.reconstruction.records import PairRecord
from ganeval.results import Estimate, HeadlineInputs, Meaning, Result, SampleField
from ganeval.runtime.disk_array import DiskArray
from ganeval.samples import Sample
from ganeval.stats.significance import compute_mean_interval

GALLERY_SIZE = 12
PERCEPTUAL_METADATA = Meaning(
    "the mean cosine distance between the CNN features of outputs and targets, from 0 to 1; it is not LPIPS, and lower "
    "is better",
    "Perceptual distance",
)
SCALAR_METADATA = {
    "perceptual": PERCEPTUAL_METADATA,
    "psnr": Meaning("the mean peak signal-to-noise ratio against the targets, in dB; higher is better", "PSNR"),
    "ssim": Meaning("the mean structural similarity to the targets, up to 1; higher is better", "SSIM"),
    "input_psnr": Meaning("the PSNR of the inputs, resized bicubically; the outputs' is best above it", detail=True),
    "mean": PERCEPTUAL_METADATA,  # Comparisons read the title of the per-sample score from this key.
    "worst": Meaning("the outputs that are farthest from their targets, with their errors; darker is better"),
    "best": Meaning("the outputs that are closest to their targets, with their errors; darker is better"),
}
SAMPLE_FIELDS = {
    "psnr": SampleField("PSNR", "score", higher_is_better=True),
    "ssim": SampleField("SSIM", "score", higher_is_better=True),
}


def build_result(
    name: str, samples: Sequence[Sample], records: Sequence[PairRecord], settings: dict[str, Any]
) -> Result:
    diverged_heatmap = DiskArray(np.ones((1, 1), np.float16))
    records = [
        record
        if sample.status == "ok"
        else replace(record, psnr=0.0, ssim=0.0, perceptual=1.0, heatmap=diverged_heatmap)
        for sample, record in zip(samples, records, strict=True)
    ]
    distances = torch.tensor([record.perceptual for record in records], dtype=torch.float64)
    scalars = _compute_scalars(records, _estimate_mean({"distances": distances}))

    valid_rows = [row for row, sample in enumerate(samples) if sample.status == "ok"]
    native_size = round(median(min(sample.size) for sample in samples))
    valid_indices = [samples[row].index for row in valid_rows]
    indices_by_distance = [samples[row].index for row in distances.argsort(stable=True).tolist()]
    return Result(
        scalars,
        values=[
            {name: record.perceptual, "perceptual": record.perceptual, "psnr": record.psnr, "ssim": record.ssim}
            for record in records
        ],
        heatmaps=[record.heatmap for record in records],
        heatmap_label="perceptual error",
        galleries={"worst": indices_by_distance[::-1][:GALLERY_SIZE], "best": indices_by_distance[:GALLERY_SIZE]},
        settings=settings,
        meanings=SCALAR_METADATA,
        sample_fields={name: SampleField(PERCEPTUAL_METADATA.title, "score"), **SAMPLE_FIELDS},
        findings=diagnose_pairs([records[row] for row in valid_rows], valid_indices, native_size),
        headline="perceptual",
        headline_inputs=HeadlineInputs({"distances": distances}, settings, _estimate_mean),
        overrides_headline=True,
        summary=_describe_scores(scalars),
        is_diagnosed=len(valid_rows) >= MIN_IMAGE_COUNT,
    )


def _estimate_mean(tensors: dict[str, Tensor]) -> Estimate:
    distances = tensors["distances"].tolist()
    return Estimate(fmean(distances), *compute_mean_interval(distances))


def _compute_scalars(records: Sequence[PairRecord], perceptual: Estimate) -> dict[str, float]:
    scalars = {
        "perceptual": perceptual.value,
        "psnr": fmean(record.psnr for record in records),
        "ssim": fmean(record.ssim for record in records),
    }
    if len(records) > 1:
        scalars |= {"perceptual_low": perceptual.low, "perceptual_high": perceptual.high}
    if input_psnrs := [record.input_psnr for record in records if record.input_psnr is not None]:
        scalars["input_psnr"] = fmean(input_psnrs)
    return scalars


def _describe_scores(scalars: dict[str, float]) -> str:
    reference = f"their inputs score {scalars['input_psnr']:.2f} dB" if "input_psnr" in scalars else "higher is better"
    return (
        f"the outputs match their targets with a PSNR of {scalars['psnr']:.2f} dB ({reference}) and an SSIM of "
        f"{scalars['ssim']:.4f} (1 is exact)"
    )
