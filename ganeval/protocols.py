"""The four extension points: sources, metrics, detectors and judges.

Each has a protocol, which lists the required members, and a base class, which adds the optional ones with defaults.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from ganeval.results import Detection, Result
from ganeval.samples import Batch, Prompt, Sample

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

DEFAULT_THRESHOLD = 0.6  # The CSED paper's minimum detection confidence.


@runtime_checkable
class Source(Protocol):
    """The required members of a source. `BaseSource` documents them."""

    @property
    def size(self) -> int:
        """The default number of samples in an evaluation."""

    @property
    def prompts(self) -> Sequence[Prompt] | None:
        """The samples' prompts, or None for an unconditional source."""

    def draw(self, indices: Sequence[int]) -> Batch:
        """Return the samples with these indices."""


@runtime_checkable
class Metric(Protocol):
    """The required members of a metric. `BaseMetric` documents them."""

    name: str

    def measure(self, batch: Batch) -> list[Any]:
        """Return one record for each image."""

    def summarise(self, samples: list[Sample], records: list[Any]) -> Result:
        """Reduce all records to a result."""


@runtime_checkable
class Detector(Protocol):
    """The required members of a detector. `BaseDetector` documents them."""

    @property
    def vocabulary(self) -> Sequence[str]:
        """The labels that it can return."""

    def __call__(self, images: Tensor, /) -> Sequence[Sequence[Detection | str]]:
        """Return the objects in each image."""


class Judge(Protocol):
    """The required member of a judge. `BaseJudge` documents it."""

    def __call__(self, image: Tensor, questions: Sequence[str], /) -> Sequence[float]:
        """Return the probability of "yes" for each question."""


class BaseSource(ABC):
    """Base class for sources of images. A subclass sets `size` and implements `draw`.

    Attributes:
        size: The default number of samples in an evaluation. Unless `live` is true, also the maximum.
        name: The model or directory, as reports show it.
        prompts: The samples' prompts, or None for an unconditional source.
        live: Whether images are generated on demand, so that any index is valid.
        modules: Modules that are in eval mode during `draw`, and whose state is restored afterwards.
        device: The device on which `modules` compute, if their weights are elsewhere.
        batch_size: The default number of indices in a call to `draw`.
        classes: The class names, if the prompts are class names.
        value_range: The value range of its images before their conversion to uint8.
        has_inputs: Whether its batches have `inputs`. `size` is then their count, even if `live` is true.
        has_targets: Whether its batches have `targets`.
    """

    size: int
    name: str = ""
    prompts: Sequence[Prompt] | None = None
    live: bool = False
    modules: Sequence[nn.Module] = ()
    device: torch.device | None = None
    batch_size: int = 32
    classes: Sequence[str] | None = None
    value_range: Any = None
    has_inputs: bool = False
    has_targets: bool = False

    @property
    def has_prompts(self) -> bool:
        """Whether samples have prompts. A dataset's labels count, although `prompts` does not list them."""
        return self.prompts is not None

    @abstractmethod
    def draw(self, indices: Sequence[int]) -> Batch:
        """Load or generate samples. Sample `i` must not depend on the other indices of the call.

        Args:
            indices: Sample indices, in [0, `size`) unless `live` is true.

        Returns:
            One sample and one uint8 RGB image of shape (3, H, W) for each index, in order.
        """

    def raise_if_unusable(self) -> None:
        """Raise an error that was deferred while images were added to the source. The default does nothing."""

    def get_file_name(self, index: int) -> str | None:
        """Look up the name of an image's file without decoding it.

        Args:
            index: A sample index.

        Returns:
            A relative path, or None if the image is not a file.
        """
        return None

    def hash_files(self, indices: Sequence[int]) -> str | None:
        """Hash image files, so that their cached features are found without decoding them.

        Args:
            indices: Sample indices.

        Returns:
            A hash of the files' contents and decoding options, or None if the images are not files.
        """
        return None


class BaseMetric(ABC):
    """Base class for metrics. A subclass sets `name`, and implements `measure` and `summarise`.

    Attributes:
        name: The prefix of its tags, and the key of each sample's score.
    """

    name: str

    @abstractmethod
    def measure(self, batch: Batch) -> list[Any]:
        """Compute per-image records. It runs on every process.

        Args:
            batch: Samples with status "ok" or "diverged", and their uint8 RGB images of shape (3, H, W).

        Returns:
            One small record for each image. With several processes, records must be picklable.
        """

    @abstractmethod
    def summarise(self, samples: list[Sample], records: list[Any]) -> Result:
        """Reduce all records to a result. It runs on the main process.

        Args:
            samples: All scored samples, in index order.
            records: The record of each sample.

        Returns:
            The scalars, per-sample values, tables and findings to report.
        """

    def rehearse(self, samples: list[Sample], records: list[Any]) -> Result | None:
        """Replace `summarise` in a callback's start-up dry run. Override it if `summarise` keeps state.

        Args:
            samples: A few samples, repeated up to the evaluation's count.
            records: The record of each sample.

        Returns:
            A result to validate, or None.
        """
        return self.summarise(samples, records)

    def prepare(self, source: Source, device: torch.device) -> None:
        """Prepare for an evaluation, and raise if the configuration is invalid. The default does nothing.

        Args:
            source: The source that is about to be evaluated.
            device: The device on which to compute.
        """

    def finish(self) -> None:
        """Clean up on every process after an evaluation, even a failed one. The default does nothing."""

    def offload(self) -> None:
        """Free the device's memory, for `Callback(offload=True)`. The default does nothing."""

    def state_dict(self) -> dict[str, Tensor]:
        """Export the learned state, for checkpoints and for other processes.

        Returns:
            A flat dict of tensors, which is empty by default.
        """
        return {}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Restore the learned state. The default does nothing.

        Args:
            state: A value that `state_dict` returned.
        """

    def get_real_source(self) -> BaseSource | None:
        """Identify the real images, whose black fraction decides whether black samples count as diverged.

        Returns:
            The source of the real images that the metric compares samples with, or None.
        """
        return None


class BaseDetector(ABC):
    """Base class for CSED's detectors. A subclass sets `vocabulary` and implements `__call__`.

    Attributes:
        vocabulary: The labels that it can return.
        name: Recorded in reports, which compare only if it is equal. By default, the class name.
        min_size: The minimum height and width of an image, in pixels. Smaller images are rejected.
        default_threshold: The minimum confidence when the metric's `threshold` is None.
        miss_rates: Each label's miss rate on real images, or a function from the threshold to those.
        exclusive: Whether it returns one label for each image, so that a wrong label is a replacement.
        count_confidence: The confidence from which an object counts against an exact number.
        senses: WordNet senses, such as "kite.n.03", of labels whose most frequent sense is wrong.
        open_vocabulary: Whether it is called as `detector(images, words)`, with one image and its prompt's nouns.
    """

    vocabulary: Sequence[str]
    name: str = ""
    min_size: int = 0
    default_threshold: float = DEFAULT_THRESHOLD
    miss_rates: Mapping[str, float] | Callable[[float], Mapping[str, float]] = MappingProxyType({})
    exclusive: bool = False
    count_confidence: float = 0.0
    senses: Mapping[str, str] = MappingProxyType({})
    open_vocabulary: bool = False

    @abstractmethod
    def __call__(self, images: Tensor, /) -> Sequence[Sequence[Detection | str]]:
        """Detect objects. The metric applies the threshold.

        Args:
            images: uint8 RGB images of shape (N, 3, H, W).

        Returns:
            For each image, a list of detections or of plain labels.
        """

    def to(self, device: torch.device) -> Any:
        """Move the weights before an evaluation. If this is overridden, images arrive on `device` too.

        It is never called on an `nn.Module`, which may be part of your training.

        Args:
            device: The device on which the metric computes.

        Returns:
            Any value, such as `self`. It is ignored.
        """


class BaseJudge(ABC):
    """Base class for CSED's judges, which answer yes-or-no questions. A subclass implements `__call__`.

    Attributes:
        name: Recorded in reports, which compare only if it is equal. By default, the class name.
    """

    name: str = ""

    @abstractmethod
    def __call__(self, image: Tensor, questions: Sequence[str], /) -> Sequence[float]:
        """Answer questions about one image.

        Args:
            image: A uint8 RGB image of shape (3, H, W).
            questions: Yes-or-no questions in English.

        Returns:
            The probability of "yes" for each question, in [0, 1].
        """

    def to(self, device: torch.device) -> Any:
        """Move the weights, as `BaseDetector.to` does. After an evaluation it is called with the CPU.

        Args:
            device: The device on which the metric computes.

        Returns:
            Any value, such as `self`. It is ignored.
        """
