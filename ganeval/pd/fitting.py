"""`PixelDistance.fit`: its schedule, progress bar, sampling, validation and periodic checkpoints."""

import math
import time
from collections.abc import Callable, Iterator, Sequence

import torch
from tqdm import tqdm

from ganeval.pd.checkpoint import FitProgress, load_fit_checkpoint, restore_detector, save_detector
from ganeval.pd.detector import ErrorDetector, TrainableDetector
from ganeval.pd.generated_set import build_columns, compare_with_reference
from ganeval.pd.preprocessing import ImageRecord
from ganeval.pd.reference import Reference, compute_max_image_count
from ganeval.pd.unet_detector.training import UNetTrainer, create_unet_trainer
from ganeval.protocols import BaseSource
from ganeval.runtime.distributed import RankGroup
from ganeval.runtime.serialization import PathLike
from ganeval.samples import Batch, Sample
from ganeval.sources.batching import iterate_random_batches

DEFAULT_STEPS = 2000
CHECKPOINT_INTERVAL_SECONDS = 20.0
DEFAULT_LIVE_SAMPLE_COUNT = 1024
DEFAULT_STORED_SAMPLE_COUNT = 4096
MIN_SAMPLE_COUNT_AT_DEADLINE = 32
PERIODIC_VALIDATION_COUNT = 64  # This and the next count collages for each U-Net.
FINAL_VALIDATION_COUNT = 128
PROGRESS_BAR_FORMAT = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"


class FitSchedule:
    """Runs until `max_steps` or `max_seconds`, whichever comes first. An interrupted run's progress counts."""

    def __init__(self, max_steps: int | None, max_seconds: float | None, show_progress: bool) -> None:
        for name, limit in (("steps", max_steps), ("seconds", max_seconds)):
            if limit is not None and not limit > 0:
                raise ValueError(f"{name} must be positive, got {limit}.")
        if max_steps is None and max_seconds is None:
            max_steps = DEFAULT_STEPS
        self.max_steps = max_steps or math.inf
        self.max_seconds = max_seconds or math.inf
        self.completed_steps = 0
        self.elapsed_seconds = 0.0
        self._show_progress = show_progress
        self._last_update_time = time.monotonic()

    def restore_progress(self, progress: FitProgress) -> None:
        self.completed_steps = progress.steps
        self.elapsed_seconds = progress.seconds

    def update_progress(self) -> float:
        """Update `elapsed_seconds`, and return the completed fraction."""
        now = time.monotonic()
        self.elapsed_seconds += now - self._last_update_time
        self._last_update_time = now
        return max(self.completed_steps / self.max_steps, self.elapsed_seconds / self.max_seconds)

    def iterate_steps(self, ranks: RankGroup, on_checkpoint: Callable[[], dict[str, float]]) -> Iterator[float]:
        """Yield the completed fraction before each step, which is the same on every rank.

        The main rank calls `on_checkpoint` periodically, and the progress bar shows its result.
        """
        last_checkpoint_time = time.monotonic()
        is_hidden = not (self._show_progress and ranks.is_main)
        with tqdm(total=1.0, desc="Training", bar_format=PROGRESS_BAR_FORMAT, disable=is_hidden) as progress_bar:
            while True:
                timings = torch.tensor([self.update_progress(), time.monotonic() - last_checkpoint_time])
                ranks.all_reduce_mean([timings])
                progress, seconds_since_checkpoint = timings.tolist()
                progress = min(progress, 1)
                progress_bar.update(progress - progress_bar.n)
                if progress == 1 and self.completed_steps:  # Take one step even if loading used all the time.
                    return
                if seconds_since_checkpoint > CHECKPOINT_INTERVAL_SECONDS:
                    progress_bar.set_postfix(ranks.run_on_main(on_checkpoint))
                    last_checkpoint_time = time.monotonic()
                yield progress
                self.completed_steps += 1


def collect_samples(
    source: BaseSource,
    preprocess_batch: Callable[[Batch], list[ImageRecord]],
    sample_count: int | None,
    schedule: FitSchedule,
    ranks: RankGroup,
) -> tuple[list[Sample], list[ImageRecord]]:
    """Collect `sample_count` samples, or by default as many as training uses, within a third of the time limit."""
    default_count = max(source.size, DEFAULT_LIVE_SAMPLE_COUNT) if source.live else DEFAULT_STORED_SAMPLE_COUNT
    deadline = time.monotonic() + schedule.max_seconds / 3
    batches = iterate_random_batches(source, sample_count or default_count)
    samples: list[Sample] = []
    records: list[ImageRecord] = []

    def needs_more_samples() -> bool:
        if sample_count is not None:
            return True
        is_timed_out = time.monotonic() > deadline and len(records) >= MIN_SAMPLE_COUNT_AT_DEADLINE
        return not is_timed_out and len(records) < compute_max_image_count(records[0].input_sizes.heatmap)

    def collect_batch() -> bool:
        """Return whether to continue. A rank that has halved its batch size collects as many samples as the others."""
        target_count = len(records) + source.batch_size
        for batch in batches:
            samples.extend(batch.samples)
            records.extend(preprocess_batch(batch))
            if len(records) >= target_count:
                return needs_more_samples()
        return False

    while all(ranks.run_on_all_ranks(collect_batch)):
        pass
    if len(records) < 2:
        raise ValueError(f"source must have at least 2 usable generated images for fit, got {len(records)}.")
    return samples, records


def resume_fit(
    detector: ErrorDetector, path: PathLike, reference: Reference, schedule: FitSchedule, ranks: RankGroup
) -> ErrorDetector:
    """Restore the detector and `schedule` from the checkpoint at `path`, if it exists."""
    checkpoint = ranks.run_on_main(lambda: load_fit_checkpoint(path, detector.settings, reference.content_hash))
    if checkpoint is None:
        return detector
    state, progress = checkpoint
    schedule.restore_progress(progress)
    return restore_detector(detector, state)


def fit_detector(
    detector: TrainableDetector,
    reference: Reference,
    samples: Sequence[Sample],
    records: Sequence[ImageRecord],
    *,
    is_live: bool,
    schedule: FitSchedule,
    checkpoint_path: PathLike | None,
    ranks: RankGroup,
) -> dict[str, float]:
    """Fit the probes, train the U-Nets and return the validation. Each rank holds all images and samples collages."""

    def prepare_trainer() -> UNetTrainer:
        generated = compare_with_reference(build_columns(samples, records, is_live=is_live), reference)
        detector.fit_probes(reference, generated, records)
        return create_unet_trainer(detector.ensure_unets(), reference, generated, samples, records)

    trainer = ranks.run_locally(prepare_trainer)
    reference.clear_record_cache()

    def save_checkpoint() -> None:
        if checkpoint_path and ranks.is_main:
            progress = FitProgress(schedule.completed_steps, schedule.elapsed_seconds, reference.content_hash)
            save_detector(detector, checkpoint_path, progress)

    def save_and_validate() -> dict[str, float]:
        save_checkpoint()
        validation = trainer.validate_networks(PERIODIC_VALIDATION_COUNT)
        validation.pop("dead", None)
        return validation

    try:
        trainer.train_networks(schedule.iterate_steps(ranks, save_and_validate), ranks)
    except KeyboardInterrupt:
        save_checkpoint()
        raise
    if ranks.world_size > 1:  # BatchNorm's statistics differ slightly between ranks.
        detector.load_state_dict(ranks.run_on_main(detector.state_dict))
    ranks.run_on_main(save_checkpoint)
    return trainer.validate_networks(FINAL_VALIDATION_COUNT) | {"steps": schedule.completed_steps}
