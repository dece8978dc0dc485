"""Keep the real images' `Reference`, and all that depends only on it, between evaluations."""

from collections.abc import Sequence

from ganeval.images.transforms import Size
from ganeval.pd.detector import ErrorDetector
from ganeval.pd.likeness import LikenessScorer, is_likeness_enabled
from ganeval.pd.patch_detector.detector import PatchDetector
from ganeval.pd.preprocessing import InputSizes, select_input_sizes
from ganeval.pd.reference import RealImages, Reference, load_reference
from ganeval.pd.settings import Settings
from ganeval.protocols import BaseSource
from ganeval.sources.batching import sample_image_sizes


class ReferenceCache:
    def __init__(self, images: RealImages) -> None:
        self.images = images
        self.likeness_scorer: LikenessScorer | None = None  # It belongs to the latest reference.
        self._reference: Reference | None = None

    def select_input_sizes(self, generated_sizes: Sequence[Size], settings: Settings) -> InputSizes:
        real_sizes = self.images.sample_image_sizes() or generated_sizes
        return select_input_sizes(generated_sizes, real_sizes, settings)

    def load_reference(self, input_sizes: InputSizes, detector: ErrorDetector) -> Reference:
        """Return the reference for `input_sizes`, which is reused while it is current."""
        if self._reference and self._reference.is_current(input_sizes):
            return self._reference
        reference = load_reference(self.images, input_sizes, detector.load_backbone())
        if isinstance(detector, PatchDetector):
            detector.load_adaptation(reference)
        likeness_scorer = None
        if is_likeness_enabled(detector.settings, self.images.source.size):
            likeness_scorer = LikenessScorer.from_reference(reference, detector.load_patch_network())
        self._reference = reference
        self.likeness_scorer = likeness_scorer
        return reference

    def ensure_adapted(self, detector: ErrorDetector, source: BaseSource) -> None:
        """Adapt a pretrained detector that no evaluation has adapted yet, at the sizes of the images in `source`."""
        if not isinstance(detector, PatchDetector) or detector.is_fitted:
            return
        if sizes := sample_image_sizes(source):
            reference = self.load_reference(self.select_input_sizes(sizes, detector.settings), detector)
            detector.fit_real_images(reference)
            reference.clear_record_cache()
