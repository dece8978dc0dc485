"""Select sample indices, load them from a source in batches, and compute statistics of the source's images.

A batch is limited by its pixel count, so that memory is bounded for any mix of image sizes.
"""

import math
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from ganeval.images.conversion import BLACK_NOTE, QuantisedBatch
from ganeval.images.transforms import Size
from ganeval.images.value_ranges import RangeStatistics
from ganeval.protocols import BaseSource
from ganeval.runtime.devices import AdaptiveBatchSize
from ganeval.runtime.distributed import RankGroup
from ganeval.runtime.isolation import prepare_for_sampling
from ganeval.samples import Batch, Sample
from ganeval.stats.significance import is_significantly_rarer

T = TypeVar("T")

BATCH_PIXEL_BUDGET = 2**25  # 32 images of 1024 px.
MAX_RANGE_PROBE_IMAGES = 256
MAX_BLACK_PROBE_IMAGES = 1024
# This is less strict than the level of a finding, since undetected divergence may cost the best checkpoint.
DIVERGENCE_SIGNIFICANCE = 0.01


@dataclass
class _RangeState:
    statistics: RangeStatistics = field(default_factory=RangeStatistics)  # Covers all images loaded so far.
    is_probed: bool = False


_range_states: WeakKeyDictionary[BaseSource, _RangeState] = WeakKeyDictionary()


class PixelBoundedSource(BaseSource):
    """A source that can determine an image's size before it decodes the batch."""

    @abstractmethod
    def count_pixels(self, index: int) -> int:
        """Return the height × width of the image at `index`."""

    def select_prefix(self, indices: Sequence[int]) -> list[int]:
        """Select the indices of one batch.

        Args:
            indices: Sample indices, in [0, `size`).

        Returns:
            The leading indices, up to the one at which their images reach 2**25 pixels in total.
        """
        return take_within_budget(indices, self.count_pixels)

    def load_prefix(self, indices: Sequence[int]) -> Batch:
        """Load one batch.

        Args:
            indices: Sample indices, in [0, `size`).

        Returns:
            The samples at `select_prefix(indices)`.
        """
        return self.draw(self.select_prefix(indices))


def take_within_budget(items: Iterable[T], count_pixels: Callable[[T], int]) -> list[T]:
    """Return the leading items, including the one that reaches BATCH_PIXEL_BUDGET. Later items are not consumed."""
    prefix = []
    pixel_count = 0
    for item in items:
        prefix.append(item)
        pixel_count += count_pixels(item)
        if pixel_count >= BATCH_PIXEL_BUDGET:
            break
    return prefix


def select_stratified_indices(source: BaseSource, count: int) -> Sequence[int]:
    """Select an evaluation's indices, sorted and deterministic: one from each of `count` equal intervals.

    A fixed stride would omit some categories of a prompt list that cycles through its categories.
    """
    available_count = len(source.prompts or ()) if source.live and not source.has_inputs else source.size
    if count >= available_count:
        return range(count)
    edges = np.arange(count + 1) * available_count // count
    return list(np.random.default_rng(0).integers(edges[:-1], edges[1:]).tolist())


def select_random_indices(source: BaseSource, count: int) -> list[int]:
    """Select up to `count` indices uniformly without replacement, with a fixed seed."""
    source.raise_if_unusable()
    if source.live and not (source.has_inputs and count < source.size):
        return list(range(count))
    return list(np.random.default_rng(0).permutation(source.size)[:count].tolist())


def iterate_rank_shards(count: int, batch_size: int, ranks: RankGroup) -> Iterator[range]:
    """Yield this rank's indices in each round. All ranks get the same number of rounds, so a shard may be empty."""
    batch_size = min(batch_size, math.ceil(count / ranks.world_size))
    for round_start in range(0, count, batch_size * ranks.world_size):
        shard_start = round_start + ranks.rank * batch_size
        yield range(shard_start, min(shard_start + batch_size, count))


def iterate_batches(
    source: BaseSource,
    indices: Sequence[int],
    batch_size: AdaptiveBatchSize | None = None,
    *,
    check_range: bool = True,
) -> Iterator[Batch]:
    """Load the samples at `indices` in order, in batches that fit in memory, with the source's modules in eval mode."""
    batch_size = batch_size or AdaptiveBatchSize(source.batch_size)
    for batch in _load_batches(source, indices, batch_size):
        if isinstance(batch, QuantisedBatch) and not batch.range_error:
            batch = replace(batch, range_error=_find_source_range_error(source, batch, batch_size))
        if batch.range_error and check_range:
            raise ValueError(batch.range_error)
        yield batch


def iterate_random_batches(source: BaseSource, count: int) -> Iterator[Batch]:
    """Load `count` random samples, and yield those with status "ok"."""
    unreadable_samples = []
    for batch in iterate_batches(source, select_random_indices(source, count)):
        unreadable_samples += batch.filter_by_status("unreadable").samples
        if usable_batch := batch.filter_by_status("ok"):
            yield usable_batch
    warn_of_unreadable_images(unreadable_samples)


def warn_of_unreadable_images(samples: list[Sample]) -> None:
    if samples:
        names = [sample.name for sample in samples[:10]]
        warnings.warn(f"Skipped {len(samples)} unreadable images: {names}", stacklevel=3)


def load_sharded_batch(source: BaseSource, indices: Sequence[int]) -> Batch:
    """Run exactly one forward pass. Under FSDP it is a collective, so one rank can neither retry nor probe further."""
    with prepare_for_sampling(source.modules):
        batch = source.draw(indices)
    if isinstance(batch, QuantisedBatch) and not batch.range_error:
        return replace(batch, range_error=_update_range_state(source, batch).statistics.find_range_error())
    return batch


def _update_range_state(source: BaseSource, batch: QuantisedBatch) -> _RangeState:
    state = _range_states.setdefault(source, _RangeState())
    state.statistics = state.statistics.merge(batch.statistics)
    return state


def _load_batches(source: BaseSource, indices: Sequence[int], batch_size: AdaptiveBatchSize) -> Iterator[Batch]:
    start = 0

    def load_batch(max_count: int) -> tuple[Batch, int]:
        """Return the next batch, and the number of indices that it consumed."""
        next_indices = indices[start : start + max_count]
        with prepare_for_sampling(source.modules):
            if not isinstance(source, PixelBoundedSource):
                return source.draw(next_indices), max_count
            batch = source.load_prefix(next_indices)
            return batch, len(batch)

    while start < len(indices):
        batch, consumed_count = batch_size.run_with_retry(load_batch, len(indices) - start)
        start += consumed_count
        yield batch


def _find_source_range_error(source: BaseSource, batch: QuantisedBatch, batch_size: AdaptiveBatchSize) -> str | None:
    """Return an error message if the images use only a part of their range, even after probing more of `source`."""
    state = _update_range_state(source, batch)
    if state.statistics.find_range_error() and not state.is_probed:
        probe_indices = select_random_indices(source, MAX_RANGE_PROBE_IMAGES)
        for probe_batch in _load_batches(source, probe_indices, batch_size):
            if isinstance(probe_batch, QuantisedBatch):
                state.statistics = state.statistics.merge(probe_batch.statistics)
            if not state.statistics.find_range_error():
                return None
        state.is_probed = True
    return state.statistics.find_range_error()


def sample_image_sizes(source: BaseSource) -> list[Size]:
    """Return the sizes of a few random images with status "ok"."""
    for count in (16, 256):
        sizes = []
        for batch in iterate_batches(source, select_random_indices(source, count)):
            sizes += [sample.size for sample in batch.filter_by_status("ok").samples]
        if sizes:
            return sizes
    return []


class BlackImageFilter:
    """Distinguishes a diverged generator's black samples from those that reproduce black training images."""

    def __init__(self, real_source: BaseSource) -> None:
        self._real_source = real_source
        self._probed_source_size = 0
        self._probed_count = 0
        self._black_count = 0

    def apply(self, samples: Sequence[Sample]) -> None:
        """Mark black samples as "blank", unless their rate is significantly above that of the real images."""
        black_samples = [sample for sample in samples if sample.status == "diverged" and sample.note == BLACK_NOTE]
        if len(black_samples) in (0, len(samples)):
            return
        self._count_black_real_images()
        if not self._black_count:
            return
        counts = (self._black_count, self._probed_count, len(black_samples), len(samples))
        if is_significantly_rarer(*counts, significance_level=DIVERGENCE_SIGNIFICANCE):
            return
        for sample in black_samples:
            sample.status = "blank"
            sample.note = f"{BLACK_NOTE}, as are {self._black_count} of {self._probed_count} real images"

    def _count_black_real_images(self) -> None:
        if self._real_source.size == self._probed_source_size:  # Only a stream changes its size.
            return
        indices = select_random_indices(self._real_source, MAX_BLACK_PROBE_IMAGES)
        batches = iterate_batches(self._real_source, indices, check_range=False)
        self._black_count = sum(sample.note == BLACK_NOTE for batch in batches for sample in batch.samples)
        self._probed_count = len(indices)
        self._probed_source_size = self._real_source.size
