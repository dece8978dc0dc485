import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import write_images

import ganeval
from ganeval.runtime import cache
from ganeval.sources import image_files
from ganeval.sources.feature_cache import extract_features_cached


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch):
    monkeypatch.setenv("GANEVAL_CACHE", str(Path("cache").resolve()))


class MeanExtractor:
    """Computes each image's mean, and counts the images."""

    def __init__(self):
        self.image_count = 0

    def __call__(self, batch):
        self.image_count += len(batch)
        return {"mean": torch.stack([image.float().mean() for image in batch.images])}


def extract_means(images, cache_key="a", extractor=None, **options):
    source = ganeval.from_images(images, **options)
    return extract_features_cached(source, source.size, cache_key, extractor or MeanExtractor())


def count_cache_misses(images, cache_key="a"):
    extractor = MeanExtractor()
    extract_means(images, cache_key, extractor)
    return extractor.image_count


def test_entries_are_keyed_by_image_content_and_cache_key(real):
    assert count_cache_misses(real[:40]) == 40
    assert count_cache_misses(real[:40].clone()) == 0
    assert count_cache_misses(real[:40], cache_key="b") == 40
    assert count_cache_misses(real[:40].flip(2)) == 40


def test_cached_features_equal_computed_features(real):
    computed = extract_means(real[:40])
    cached = extract_means(real[:40])
    assert torch.allclose(computed.tensors["mean"], real[computed.indices].float().mean((1, 2, 3)))
    assert torch.equal(cached.tensors["mean"], computed.tensors["mean"])


def test_cache_directory_is_private():
    cache.save_entry("key", {"features": torch.ones(1)})
    assert Path("cache").stat().st_mode & 0o077 == 0


def test_only_changed_files_are_decoded(real, monkeypatch):
    images = real[:10].clone()
    images[3] = 0
    write_images("real", images)
    extract_means("real", prompts=list("abcdefghij"))

    decoded_paths = []
    decode_file = image_files.decode_file

    def record_decoding(path, sample):
        decoded_paths.append(path)
        return decode_file(path, sample)

    monkeypatch.setattr(image_files, "decode_file", record_decoding)
    Path("real").rename("moved")
    new_prompts = list("ABCDEFGHIJ")
    cached = extract_means("moved", prompts=new_prompts)
    expected_prompts = {index: prompt for index, prompt in enumerate(new_prompts) if index != 3}
    assert decoded_paths == []
    assert dict(zip(cached.indices, cached.prompts, strict=True)) == expected_prompts

    write_images("moved", real[20:21], ["0.png"])
    changed = extract_means("moved")
    assert changed.tensors["mean"][changed.indices.index(0)] == real[20].float().mean()


def test_unreadable_files_are_not_cached(real, monkeypatch):
    write_images("real", real[:4])
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="4 unreadable"):
        patch.setattr(image_files.Image, "open", lambda *_, **__: 1 / 0)
        assert extract_means("real").indices == []
    assert len(extract_means("real").indices) == 4


def test_eviction_deletes_least_recently_used_entry_and_keeps_other_files(monkeypatch):
    monkeypatch.setenv("GANEVAL_CACHE_MB", "1")
    for timestamp, key in enumerate("abcd"):
        cache.save_entry(key, {"features": torch.zeros(75_000)})
        os.utime(cache._build_entry_path(key), (timestamp, timestamp))
    Path("cache/model.safetensors").write_bytes(bytes(2**21))

    cache.load_entry("a")
    cache.evict_entries()

    assert [key for key in "abcd" if cache.load_entry(key)] == ["a", "c", "d"]
    assert Path("cache/model.safetensors").exists()


def test_corrupt_entry_is_recomputed_and_replaced(real):
    extract_means(real[:4])
    (entry_path,) = Path("cache").iterdir()
    entry_path.write_bytes(b"corrupt")
    assert count_cache_misses(real[:4]) == 4
    assert count_cache_misses(real[:4]) == 0


def test_entry_with_zeroed_payload_is_a_miss():
    cache.save_entry("key", {"features": torch.ones(4, 8), "empty": torch.ones(0), "count": torch.tensor(3)})
    assert cache.load_entry("key")["count"] == 3

    (entry_path,) = Path("cache").iterdir()
    entry_path.write_bytes(entry_path.read_bytes()[:-16] + bytes(16))
    assert cache.load_entry("key") is None


def test_limit_of_zero_disables_cache(real, monkeypatch):
    extract_means(real[:4])
    monkeypatch.setenv("GANEVAL_CACHE_MB", "0")
    assert count_cache_misses(real[:4]) == 4


def test_unwritable_cache_is_bypassed(real):
    Path("cache").touch()
    assert count_cache_misses(real[:4]) == 4
    assert count_cache_misses(real[:4]) == 4


def test_concurrent_access_never_returns_wrong_entry(monkeypatch):
    monkeypatch.setenv("GANEVAL_CACHE_MB", "0.2")

    def access_random_entries(seed):
        hit_count = 0
        keys = torch.randint(8, (40,), generator=torch.Generator().manual_seed(seed))
        for key in keys.tolist():
            entry = cache.load_entry(key)
            if entry:
                assert entry["features"].tolist() == [key] * 5000
                hit_count += 1
            cache.save_entry(key, {"features": torch.full((5000,), key)})
            cache.evict_entries()
        return hit_count

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(access_random_entries, range(4))) > 0
