"""An image-to-image source of given images, and a stub metric with the shape of a reconstruction metric's results."""

from statistics import fmean

import torch

import ganeval
from ganeval import Meaning, SampleField
from ganeval.protocols import BaseSource
from ganeval.samples import Batch, Sample
from ganeval.stats.significance import compute_mean_interval

INPUT_COLOUR = (0, 0, 255)
TARGET_COLOUR = (0, 255, 0)
SAMPLE_COUNT = 20


class ImageToImageSource(BaseSource):
    def __init__(self, outputs, inputs=None, targets=None, names=None, prompts=None):
        self.size = len(outputs)
        self.prompts = prompts
        self.has_targets = targets is not None
        self.outputs = outputs
        self.inputs = inputs
        self.targets = targets
        self.names = names

    def draw(self, indices):
        samples = [
            Sample(index, prompt=self.prompts and self.prompts[index], name=self.names and self.names[index])
            for index in range(self.size)
        ]
        return Batch(samples, self.outputs, inputs=self.inputs, targets=self.targets).select_samples(indices)


class TargetErrorMetric:
    name = "error"

    def measure(self, batch):
        pairs = zip(batch.images, batch.targets, strict=True)
        return [((image.float() - target).abs().mean(0) / 255).numpy() for image, target in pairs]

    def summarise(self, samples, records):
        scores = [float(heatmap.mean()) for heatmap in records]
        low, high = compute_mean_interval(scores)
        indices = [sample.index for _, sample in sorted(zip(scores, samples, strict=True), key=lambda pair: pair[0])]
        return ganeval.Result(
            {"absolute": fmean(scores), "absolute_low": low, "absolute_high": high, "similarity": 1 - fmean(scores)},
            values=[{"error": score, "similarity": 1 - score} for score in scores],
            heatmaps=records,
            galleries={"worst": indices[::-1][:12], "best": indices[:12]},
            meanings={
                "absolute": Meaning("the mean absolute error; lower is better", "Absolute error"),
                "similarity": Meaning("1 minus the error; higher is better", "Similarity"),
            },
            sample_fields={"similarity": SampleField("Similarity", "score", higher_is_better=True)},
            findings=[ganeval.Finding("colour", "The colours differ from the targets'.", indices[::-1][:4])],
            headline="absolute",
        )


def create_solid_image(colour, height=32, width=32):
    return torch.tensor(colour, dtype=torch.uint8).view(3, 1, 1).repeat(1, height, width)


def create_image_to_image_source(offset=0, *, has_targets=True, input_size=(8, 8), **options):
    """Create a source whose outputs get darker, and further from their targets, with the index and with `offset`."""
    outputs = [create_solid_image((0, 240 - 10 * index - offset, 0)) for index in range(SAMPLE_COUNT)]
    inputs = [create_solid_image(INPUT_COLOUR, *input_size)] * SAMPLE_COUNT
    targets = [create_solid_image(TARGET_COLOUR)] * SAMPLE_COUNT if has_targets else None
    return ImageToImageSource(outputs, inputs, targets, **options)


def create_image_to_image_report(offset=0, *, include_real_images=None, **options):
    source = create_image_to_image_source(offset, **options)
    return ganeval.evaluate(source, TargetErrorMetric(), include_real_images=include_real_images)
