"""Pairing file names by stem."""

import random

import pytest

from ganeval.sources.stem_matching import match_stems, select_role_names


@pytest.mark.parametrize(
    ("names", "candidates", "expected"),
    [
        (["10.png", "A.png"], ["a.bmp", "1.bmp", "10.bmp"], [2, 0]),
        (["0002x4.png", "0001x4m.png"], ["0001.png", "0002.png"], [1, 0]),
        (["0002.png"], ["X4/0001x4.png", "X4/0002x4.png"], [1]),
        (["2_fake_B.png"], ["1_real_B.png", "2_real_B.png"], [1]),
        (["img_1_5000.png", "img_5000.png"], ["img.png", "img_1.png"], [1, 0]),
        (["baboon/baboon_ESRGAN_x4.png"], ["babyx4.png", "baboonx4.png"], [1]),
        (["box2_100.png"], ["box3.png", "box2.png"], [1]),
        (["step_2/dog/1.png"], ["cat/1.png", "dog/1.png"], [1]),
        (["1.png"], ["old/1.png", "1.png"], [1]),
    ],
)
def test_trainer_names_are_matched(names, candidates, expected):
    assert match_stems(names, candidates, "targets") == expected


@pytest.mark.parametrize(
    ("names", "candidates", "message"),
    [
        (["img_1.png", "img_2.png"], ["img.png", "img_1.png"], "stem of img_2.png, got none"),
        (["cat/1.png"], ["cat/2.png", "dog/1.png"], "stem of cat/1.png, got none"),
        (["1.png"], ["1x2.png", "1x4.png"], "stem of 1.png, got 2: 1x2.png, 1x4.png"),
    ],
)
def test_missing_or_ambiguous_match_raises(names, candidates, message):
    with pytest.raises(ValueError, match=f"targets must have .*{message}"):
        match_stems(names, candidates, "targets")


@pytest.mark.parametrize("seed", range(20))
def test_shuffled_names_with_one_suffix_match_their_stems(seed):
    rng = random.Random(seed)
    stems = [f"img_{number}" for number in rng.sample(range(120), 30)]
    suffix = rng.choice(["", "x4", "_fake_B", "_5000", "x2_5000", "_SwinIR"])
    expected = rng.sample(range(30), 10)
    names = [f"{stems[index]}{suffix}.png" for index in expected]
    assert match_stems(names, [f"{stem}.jpg" for stem in stems], "targets") == expected


def test_roles_are_selected_only_in_mixed_directory():
    names = ["1_fake_B.png", "1_real_A.png", "1_real_B.png"]
    assert [select_role_names(names, role)[0] for role in ("outputs", "inputs", "targets")] == names
    assert select_role_names(names[:1], "inputs") == names[:1]
    with pytest.raises(ValueError, match=r"targets must include .* _real_b"):
        select_role_names(names[:2], "targets")
