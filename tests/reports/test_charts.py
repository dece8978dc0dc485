import matplotlib
import numpy as np
import pytest
from PIL import ImageColor

from ganeval.reports.cards import CARD_HEIGHT, CARD_WIDTH, MAX_CARD_BYTES
from ganeval.reports.charts import CURVE_COLOURS, PLOT_BOTTOM, PLOT_TOP, render_fractions_chart, render_interval_chart

UNUSUAL_RC_PARAMS = {
    "axes.autolimit_mode": "round_numbers",
    "axes.facecolor": "black",
    "axes.grid": True,
    "axes.prop_cycle": "cycler(alpha=[0.5])",
    "figure.autolayout": True,
    "figure.dpi": 300,
    "figure.facecolor": "black",
    "font.size": 40,
    "lines.antialiased": False,
    "lines.linestyle": ":",
    "lines.marker": "x",
    "lines.markerfacecolor": "red",
    "lines.solid_capstyle": "butt",
    "markers.fillstyle": "left",
    "patch.antialiased": False,
    "path.simplify_threshold": 1.0,
    "path.sketch": (5, 50, 2),
    "path.snap": False,
    "text.usetex": True,
}


def render_values(values, title="Title"):
    history = [(step, {"x": value, "x_low": value - 1, "x_high": value + 1}) for step, value in enumerate(values)]
    return render_interval_chart(history, "x", title, "", higher_is_better=False)


def find_curve_rows(card):
    """Return the indices of the pixel rows that contain the first curve's colour."""
    is_curve = (np.asarray(card.image) == ImageColor.getrgb(CURVE_COLOURS[0])).all(-1)
    return np.flatnonzero(is_curve.any(1))


@pytest.mark.parametrize("outlier_index", [0, 501])
def test_outlier_is_plotted_to_scale(outlier_index):
    values = [20.0] * 1000
    values[outlier_index] = 90.0
    expected_top = PLOT_BOTTOM - 0.9 * (PLOT_BOTTOM - PLOT_TOP)  # The axis runs from 0 to 100.
    assert find_curve_rows(render_values(values)).min() == pytest.approx(expected_top, abs=3)


@pytest.mark.parametrize("values", [[3.0], [-4e6, 2e6], np.random.default_rng(0).normal(size=2000)])
def test_curve_fits_card_and_byte_limit(values):
    card = render_values(values)
    marker_radius = 8
    assert card.image.size == (CARD_WIDTH, CARD_HEIGHT)
    assert find_curve_rows(card).min() >= PLOT_TOP - marker_radius
    assert find_curve_rows(card).max() <= PLOT_BOTTOM + marker_radius
    assert len(card.jpeg_bytes) <= MAX_CARD_BYTES


def test_chart_neither_depends_on_nor_changes_rc_params():
    values = np.random.default_rng(0).normal(size=300).cumsum()
    expected_image = render_values(values).image
    with matplotlib.rc_context(UNUSUAL_RC_PARAMS):
        rc_params = matplotlib.rcParams.copy()
        assert render_values(values).image == expected_image
        assert dict.__eq__(matplotlib.rcParams, rc_params)  # RcParams' own comparison would select a backend.


def test_user_text_is_drawn_literally(monkeypatch):
    lines = []
    monkeypatch.setattr("ganeval.reports.cards.draw_text_line", lambda image, left, top, text, _: lines.append(text))
    render_fractions_chart([(1, {r"missing/$\x$": 0.5, "missing/_cat": 0.75})], "missing/", "$a_b$", "")
    assert lines[:4] == ["$a_b$", "Lower is better", "75% _cat", r"50% $\x$"]
