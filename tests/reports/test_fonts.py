import random

import numpy as np
import pytest

from ganeval.reports import fonts
from ganeval.reports.cards import Card


def test_missing_glyphs_become_ellipsis_or_name(monkeypatch):
    monkeypatch.setattr(fonts, "_find_fallback_font", lambda character: None)
    assert fonts.wrap_text("a dog 一只猫 🐕", 700) == ["a dog … [dog]"]


@pytest.mark.slow
@pytest.mark.parametrize("characters", ["猫犬", "कख", "🐕🐈"])
def test_fallback_font_draws_distinct_glyphs(characters):
    if not fonts._find_fallback_font(characters[0]):
        pytest.skip("needs a system font for this script")
    cards = [Card(""), Card("")]
    for card, character in zip(cards, characters, strict=True):
        card.draw_text(0, 0, character)
    assert np.asarray(cards[0].image).min() < 200
    assert cards[0].image != cards[1].image  # Two missing-glyph boxes would be identical.


def test_wrapped_lines_fit_and_mark_truncation():
    rng = random.Random(0)
    for _ in range(200):
        words = ["".join(rng.choices("iWm→é", k=rng.randint(1, 14))) for _ in range(rng.randint(1, 9))]
        width = rng.uniform(60, 400)
        lines = fonts.wrap_text(" ".join(words), width, max_lines=3)
        assert len(lines) <= 3
        assert max(map(fonts.measure_text_width, lines)) <= width + 1e-6
        assert lines[-1].endswith("…") or "".join(lines).replace(" ", "") == "".join(words)
