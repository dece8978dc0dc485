"""The contracts of metrics and sources, and the base classes of the four extension points."""

import json

import pytest
import torch
from helpers import (
    BrightnessMetric,
    ConstantDetector,
    ToyGenerator,
    add_noise,
    create_source,
    create_tiny_pipeline,
    evaluate_images,
    get_training_state,
    write_images,
)
from shapes import CLASSES
from torch.utils.data import TensorDataset
from torchmetrics.image import TotalVariation

import ganeval
from ganeval.adapters import adapt_source
from ganeval.cli.generation import DiskBackedSource, OutputNames
from ganeval.integrations.diffusers import from_pipeline
from ganeval.integrations.torchmetrics import TorchMetric
from ganeval.reports.figures import render_figures
from ganeval.sources.batching import iterate_batches
from ganeval.sources.prompt_rows import create_rows

SAMPLE_COUNT = 10
STORY = [[["small", "red", "rubber", "cube"]]]
BUILTIN_METRIC_FACTORIES = {
    "pd": lambda real: ganeval.PixelDistance(real, precision="float32"),
    "csed": lambda real: ganeval.ConceptDistance(ConstantDetector("circle", vocabulary=CLASSES)),
    "csed with classifier": lambda real: ganeval.ConceptDistance(ganeval.fit_classifier(real, precision="float32")),
    "story": lambda real: ganeval.StoryDistance(ConstantDetector("small blue rubber cube")),
}
METRIC_FACTORIES = BUILTIN_METRIC_FACTORIES | {
    "torchmetrics": lambda real: TorchMetric(TotalVariation()),
    "duck-typed": lambda real: BrightnessMetric(),
}


@pytest.mark.parametrize("metric_type", METRIC_FACTORIES)
def test_metric_contract(metric_type, real):
    def create_metric():
        metric = METRIC_FACTORIES[metric_type](ganeval.from_images(real[:40], prompts=CLASSES * 8))
        metric.name = "renamed"
        return metric

    images = add_noise(real[40 : 40 + SAMPLE_COUNT], 20) / 255
    images[1] = 0
    images[2] = torch.nan
    prompts = [STORY] * SAMPLE_COUNT if metric_type == "story" else CLASSES * 2
    source = ganeval.from_images(images, prompts=prompts, value_range=(0, 1))
    generator = ToyGenerator()
    expected_state = get_training_state(generator)

    metric = create_metric()
    report = ganeval.evaluate(source, [metric])
    assert get_training_state(generator) == expected_state

    # Every tag starts with the metric's name, and the scalars are JSON data.
    tags = [*report.scalars, *report.tables, *report.galleries]
    assert [tag for tag in tags if not tag.startswith(("renamed/", "samples/"))] == []
    assert [tag for tag in report.meanings if not tag.startswith("renamed/")] == []
    assert json.loads(json.dumps(report.scalars, allow_nan=False)) == report.scalars
    gallery_tags = {tag for tag, indices in report.galleries.items() if indices}
    assert set(render_figures(report)) == gallery_tags | set(report.pictures)

    # A blank image is not scored. Built-in metrics describe every scalar, and score a diverged image worst.
    assert report.samples[1].values == {}
    if metric_type in BUILTIN_METRIC_FACTORIES:
        assert [tag for tag in report.scalars if not report.get_scalar_metadata(tag)] == []
        assert report.samples[2].values["renamed"] == report.worst(metric, 1)[0].values["renamed"]

    # The scalars do not depend on the batch size.
    small_batch_report = ganeval.evaluate(source, [create_metric()], batch_size=3)
    assert small_batch_report.scalars == pytest.approx(report.scalars, rel=0.01, abs=1e-3)

    # Saving loses nothing, and the loaded report compares with the original.
    report.save("out")
    loaded_report = ganeval.Report.load("out")
    assert loaded_report == report
    score_table = ganeval.compare_reports({"a": report, "b": loaded_report})[0]
    assert score_table.rows
    assert [row[1] for row in score_table.rows] == [row[2] for row in score_table.rows]


class DuckTypedSource:
    """Sample `i` is a uniform image with the intensity 10 + `i`."""

    size = SAMPLE_COUNT
    prompts = None

    def draw(self, indices):
        images = [torch.full((3, 8, 8), 10 + index, dtype=torch.uint8) for index in indices]
        return ganeval.Batch([ganeval.Sample(index) for index in indices], images)


class MinimalSource(ganeval.BaseSource):
    size = SAMPLE_COUNT
    draw = DuckTypedSource.draw


def create_filled_stream(images):
    stream = ganeval.from_stream(classes=CLASSES)
    stream.add(images, torch.arange(SAMPLE_COUNT) % 5)
    return stream


def generate_noise(prompts, generators):
    return torch.stack([torch.rand(3, 16, 16, generator=generator) for generator in generators])


def create_disk_backed_source(directory):
    source = create_source(ToyGenerator())
    return DiskBackedSource(source, create_rows(source.prompts), directory, SAMPLE_COUNT, OutputNames())


SOURCE_FACTORIES = {
    "generator": lambda images, path: create_source(ToyGenerator()),
    "function": lambda images, path: ganeval.from_function(generate_noise, prompts=CLASSES * 2, value_range=(0, 1)),
    "array": lambda images, path: ganeval.from_images(images.permute(0, 2, 3, 1).numpy()),
    "dataset": lambda images, path: ganeval.from_images(TensorDataset(images, torch.arange(SAMPLE_COUNT))),
    "directory": lambda images, path: ganeval.from_images(write_images(path, images), prompts=CLASSES * 2),
    "stream": lambda images, path: create_filled_stream(images),
    "pipeline": lambda images, path: from_pipeline(create_tiny_pipeline(), CLASSES * 2, num_inference_steps=1),
    "disk-backed": lambda images, path: create_disk_backed_source(path),
    "duck-typed": lambda images, path: DuckTypedSource(),
    "subclass": lambda images, path: MinimalSource(),
}


def load_samples(source, indices):
    batches = list(iterate_batches(source, indices))
    samples = [sample for batch in batches for sample in batch.samples]
    images = [image for batch in batches for image in batch.images]
    return samples, torch.stack(images)


@pytest.mark.parametrize("source_type", SOURCE_FACTORIES)
def test_source_contract(source_type, real, tmp_path):
    original_source = SOURCE_FACTORIES[source_type](real[:SAMPLE_COUNT], tmp_path)
    assert isinstance(original_source, ganeval.Source)
    source = adapt_source(original_source)
    model = torch.nn.ModuleList(source.modules)
    expected_state = get_training_state(model)

    samples, images = load_samples(source, range(SAMPLE_COUNT))
    assert [sample.index for sample in samples] == list(range(SAMPLE_COUNT))
    assert images.dtype == torch.uint8
    assert images.shape[:-2] == (SAMPLE_COUNT, 3)
    assert len(images.unique(dim=0)) == SAMPLE_COUNT
    assert source.has_prompts == (samples[0].prompt is not None)

    # Apart from rounding, a sample does not depend on the other samples in its batch.
    subset_samples, subset_images = load_samples(source, [7, 2])
    assert [sample.prompt for sample in subset_samples] == [samples[7].prompt, samples[2].prompt]
    assert (subset_images.int() - images[[7, 2]]).abs().max() <= 1
    assert get_training_state(model) == expected_state


class MinimalMetric(ganeval.BaseMetric):
    name = "intensity"

    def measure(self, batch):
        return [image.max().item() for image in batch.images]

    def summarise(self, samples, records):
        return ganeval.Result({"max": max(records)})


class RecordingMetric(MinimalMetric):
    """Overrides the optional hooks, and records their calls."""

    def __init__(self):
        self.calls = []

    def prepare(self, source, device):
        self.calls.append("prepare")

    def rehearse(self, samples, records):
        self.calls.append("rehearse")

    def summarise(self, samples, records):
        self.calls.append("summarise")
        return super().summarise(samples, records)

    def finish(self):
        self.calls.append("finish")

    def offload(self):
        self.calls.append("offload")

    def state_dict(self):
        return {"weight": torch.tensor(3)}

    def load_state_dict(self, state):
        self.calls.append(f"load_state_dict {state['weight']}")


class MinimalDetector(ganeval.BaseDetector):
    vocabulary = ("cat", "dog")

    def __call__(self, images):
        return [[ganeval.Detection("cat", 0.7), ganeval.Detection("dog", 0.5)]] * len(images)


class MinimalJudge(ganeval.BaseJudge):
    def __call__(self, image, questions):
        return [0.25] * len(questions)


class MovableJudge(MinimalJudge):
    name = "movable"

    def __init__(self):
        self.devices = []

    def to(self, device):
        self.devices.append(torch.device(device).type)


@pytest.mark.parametrize("base_class", ["BaseSource", "BaseMetric", "BaseDetector", "BaseJudge"])
def test_subclass_without_required_methods_cannot_be_instantiated(base_class):
    subclass = type("Incomplete", (getattr(ganeval, base_class),), {})
    with pytest.raises(TypeError, match="abstract"):
        subclass()


def test_minimal_source_and_metric_subclasses_work_in_callback():
    callback = ganeval.Callback(
        MinimalSource(), MinimalMetric(), every=1, log_dir="logs", offload=True, on_error="raise"
    )
    report = callback(1)
    assert len(report.samples) == SAMPLE_COUNT  # A source is finite by default, which limits num_samples.
    assert report.scalars["intensity/max"] == 19
    assert [key for key in callback.state_dict()["tensors"] if key.startswith("intensity/")] == []


def test_live_source_subclass_accepts_indices_beyond_its_size():
    source = MinimalSource()
    source.live = True
    source.name = "ramp"
    report = ganeval.evaluate(source, MinimalMetric(), num_samples=30)
    assert report.scalars["intensity/max"] == 39
    assert report.subject == "ramp"


def test_metric_hooks_are_called_in_order():
    metric = RecordingMetric()
    callback = ganeval.Callback(MinimalSource(), metric, every=1, log_dir="logs", offload=True, on_error="raise")
    assert metric.calls == ["prepare", "rehearse", "finish", "offload"]

    metric.calls.clear()
    callback(1)
    callback.load_state_dict(callback.state_dict())
    assert metric.calls == ["prepare", "summarise", "finish", "offload", "load_state_dict 3"]


def test_detector_subclass_uses_default_threshold_unless_overridden(real):
    detector = MinimalDetector()
    report = evaluate_images(real[:1], ganeval.ConceptDistance(detector), prompts=["a cat and a dog"])
    assert report.samples[0].missing == ["dog"]
    assert "MinimalDetector" in report.settings["csed"].values()

    detector.default_threshold = 0.4
    report = evaluate_images(real[:1], ganeval.ConceptDistance(detector), prompts=["a cat and a dog"])
    assert report.samples[0].missing == []


def test_judge_subclass_answers_questions(real):
    metric = ganeval.ConceptDistance(MinimalDetector(), judge=MinimalJudge())
    report = evaluate_images(real[:1], metric, prompts=["a cat"])
    assert report.samples[0].answers[0] == "is there a cat? 25%"
    assert "MinimalJudge" in report.settings["csed"].values()


def test_judge_subclass_is_moved_before_and_after_evaluation(real):
    judge = MovableJudge()
    metric = ganeval.ConceptDistance(MinimalDetector(), judge=judge)
    report = ganeval.evaluate(ganeval.from_images(real[:1], prompts=["a cat"]), metric, device="cpu")
    assert judge.devices == ["cpu", "cpu"]
    assert "movable" in report.settings["csed"].values()
