"""Time ReconstructionError against torchmetrics' PSNR and SSIM, and measure its peak memory at two sample counts.

    python benchmarks/reconstruction.py PHOTOS

PHOTOS is any directory of photos. Random crops of them are the targets, and noisy copies the outputs.
"""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from baselines import DEVICE
from speed_inputs import BenchmarkInputs
from timing import TimedFunction, print_table_header, time_against_baseline
from torch import Tensor
from torchmetrics.functional.image import peak_signal_noise_ratio, structural_similarity_index_measure

import ganeval
from ganeval.reconstruction.pixel_scores import Convention, compute_psnr, compute_ssim

# It needs Linux. getrusage would include the memory that the subprocess shared with this process before its exec.
MEMORY_SCRIPT = "import sys, ganeval.cli; ganeval.cli.main(sys.argv[1:]); print(open('/proc/self/status').read())"
IMAGE_SIZE = 256
BATCH_SIZE = 32 if DEVICE == "cuda" else 1  # On a CPU, torchmetrics too is fastest on single images.


def run_torchmetrics(outputs: Tensor, targets: Tensor) -> None:
    for batch, target_batch in zip(outputs.split(BATCH_SIZE), targets.split(BATCH_SIZE), strict=True):
        for function in (peak_signal_noise_ratio, structural_similarity_index_measure):
            function(batch / 255, target_batch / 255, data_range=1.0)


def run_pixel_scores(outputs: Tensor, targets: Tensor) -> None:
    convention = Convention(luma=False, crop_border=0)
    for batches in zip(outputs.split(BATCH_SIZE), targets.split(BATCH_SIZE), strict=True):
        values, target_values = map(convention.convert_images, batches)
        compute_psnr(values, target_values)
        compute_ssim(values, target_values, pads_windows=True)


def measure_peak_megabytes(directory: Path, sample_count: int) -> float:
    """Score a directory against itself in a subprocess."""
    options = ["--inputs", str(directory), "--targets", str(directory), "--num-samples", str(sample_count)]
    command = [sys.executable, "-c", MEMORY_SCRIPT, "score", str(directory), *options, "--metrics", "reconstruction"]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    kilobytes = output.partition("VmHWM:")[2].split()[0]
    return int(kilobytes) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary_directory:
        inputs = BenchmarkInputs(args.photos, Path(temporary_directory), "auto")
        directory = inputs.write_crops(2560, IMAGE_SIZE)
        for count in (256, 2560):
            print(f"Peak memory for {count} pairs: {measure_peak_megabytes(directory, count):.0f} MB", flush=True)

        print_table_header()
        for count in (16, 256):
            targets = inputs.sample_crops(count, IMAGE_SIZE).to(DEVICE)
            outputs = (targets + 8 * torch.randn(targets.shape, device=DEVICE)).clamp(0, 255).to(torch.uint8)
            source = ganeval.from_images(outputs, targets=targets)
            candidates: dict[str, TimedFunction] = {
                "PSNR and SSIM alone": partial(run_pixel_scores, outputs, targets),
                "evaluate": partial(ganeval.evaluate, source, [ganeval.ReconstructionError()]),
            }
            baseline = partial(run_torchmetrics, outputs, targets)
            time_against_baseline(f"Reconstruction, {count} × {IMAGE_SIZE} px", candidates, "torchmetrics", baseline)


if __name__ == "__main__":
    main()
