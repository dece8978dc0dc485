"""Plot scalars over steps as images, because TensorBoard's first tab can draw neither a band nor several tags.

The training process may use Matplotlib too, so this module does not use pyplot, and overrides on each artist the
properties that would default to rcParams. Text is drawn by `Card`: Matplotlib's depends on rcParams that have no
such override, and cannot show colour emoji.
"""

import math
from collections.abc import Mapping, Sequence

from PIL import Image

from ganeval.reports.cards import CARD_HEIGHT, CARD_WIDTH, LINE_HEIGHT, MUTED_COLOUR, PADDING, Card
from ganeval.reports.fonts import measure_text_width
from ganeval.reports.text import format_number

History = Sequence[tuple[int, Mapping[str, float]]]  # The step and the scalars of each evaluation, in step order.

# From the Okabe-Ito palette, which is distinguishable with any colour vision deficiency.
CURVE_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#b07c00")
BAND_COLOUR = "#bcdcef"
GRID_COLOUR = "#dddddd"
PLOT_TOP = 2 * LINE_HEIGHT + 16
PLOT_BOTTOM = CARD_HEIGHT - LINE_HEIGHT - 14
LEGEND_LEFT = CARD_WIDTH - 240
DPI = 72  # Makes one point equal to one pixel.


def render_interval_chart(history: History, tag: str, title: str, description: str, higher_is_better: bool) -> Card:
    """Plot a scalar with its 95% interval, both of which the last evaluation must have."""
    tags = (tag, f"{tag}_low", f"{tag}_high")
    _, latest_scalars = history[-1]
    value, low, high = (format_number(latest_scalars[name]) for name in tags)
    direction = "Higher" if higher_is_better else "Lower"
    card = Card(description)
    card.draw_text(PADDING, 0, f"{title}: {value}")
    card.draw_text(PADDING, LINE_HEIGHT, f"{direction} is better. 95% interval {low} to {high}", MUTED_COLOUR)

    plot = _Plot(history, tags, right=CARD_WIDTH - 2 * PADDING, as_percentage=False)
    plot.add_band(f"{tag}_low", f"{tag}_high")
    plot.add_curve(tag, CURVE_COLOURS[0])
    plot.draw_on_card(card)
    return card


def render_fractions_chart(history: History, prefix: str, title: str, description: str) -> Card:
    """Plot the fractions whose tags start with `prefix`, limited to the five that are currently highest."""
    _, latest_scalars = history[-1]
    tags = [tag for tag in latest_scalars if tag.startswith(prefix)]
    tags = sorted(tags, key=lambda tag: -latest_scalars[tag])[: len(CURVE_COLOURS)]
    card = Card(description)
    card.draw_text(PADDING, 0, title)
    card.draw_text(PADDING, LINE_HEIGHT, "Lower is better", MUTED_COLOUR)

    plot = _Plot(history, tags, right=LEGEND_LEFT - 20, as_percentage=True)
    for index, (tag, colour) in enumerate(zip(tags, CURVE_COLOURS, strict=False)):
        plot.add_curve(tag, colour)
        label = f"{latest_scalars[tag]:.0%} {tag.removeprefix(prefix)}"
        card.draw_text(LEGEND_LEFT, PLOT_TOP + 1.5 * LINE_HEIGHT * index, label, colour)
    plot.draw_on_card(card)
    return card


class _Plot:
    """Matplotlib axes on a transparent figure of a card's size, whose limits include 0 and every value of `tags`."""

    def __init__(self, history: History, tags: Sequence[str], *, right: int, as_percentage: bool) -> None:
        from matplotlib.figure import Figure

        self._history = history
        values = [scalars[tag] for _, scalars in history for tag in tags if tag in scalars]
        values += [0, 1] if as_percentage else [0]
        ticks = _compute_ticks(min(values), max(values))
        self._tick_labels = {tick: format_number(tick, as_percentage) for tick in ticks}
        self._left = max(map(measure_text_width, self._tick_labels.values())) + 2 * PADDING
        self._right = right

        size_inches = (CARD_WIDTH / DPI, CARD_HEIGHT / DPI)
        self._figure = Figure(size_inches, DPI, frameon=False, layout="none")  # type: ignore[arg-type]
        width = (right - self._left) / CARD_WIDTH
        height = (PLOT_BOTTOM - PLOT_TOP) / CARD_HEIGHT
        self._axes = self._figure.add_axes((self._left / CARD_WIDTH, 1 - PLOT_BOTTOM / CARD_HEIGHT, width, height))
        self._axes.set_axis_off()
        self._axes.set_prop_cycle(color=CURVE_COLOURS)
        last_step = history[-1][0]
        step_limits = (min(history[0][0], last_step - 1), last_step)  # A single evaluation is at the right edge.
        self._axes.set(xlim=step_limits, ylim=(ticks[0], ticks[-1]))
        self._axes.hlines(ticks, *step_limits, colors=GRID_COLOUR, linestyles="solid", linewidth=2, zorder=0)

    def _get_series(self, *tags: str) -> list[list[float]]:
        """Return the steps at which all `tags` were logged, followed by each tag's values at those steps."""
        entries = [(step, scalars) for step, scalars in self._history if all(tag in scalars for tag in tags)]
        steps = [float(step) for step, _ in entries]
        return [steps, *([scalars[tag] for _, scalars in entries] for tag in tags)]

    def add_band(self, low_tag: str, high_tag: str) -> None:
        steps, lows, highs = self._get_series(low_tag, high_tag)
        # Without `where`, Matplotlib 3.6.0 raises IndexError on NumPy 1.24.0.
        self._axes.fill_between(steps, lows, highs, where=[True] * len(steps), color=BAND_COLOUR, linewidth=4)

    def add_curve(self, tag: str, colour: str) -> None:
        steps, values = self._get_series(tag)
        (line,) = self._axes.plot(steps, values, color=colour, linestyle="solid", linewidth=4, drawstyle="default")
        line.set(solid_capstyle="round", solid_joinstyle="round")
        line.set(marker="o", markevery=[-1], markersize=15, markerfacecolor=colour, markeredgewidth=0, fillstyle="full")
        line.get_path().should_simplify = False

    def draw_on_card(self, card: Card) -> None:
        from matplotlib.backends.backend_agg import FigureCanvasAgg

        for artist in (*self._axes.collections, *self._axes.lines):
            artist.set(antialiased=True, clip_on=False, path_effects=[], sketch_params=None, snap=False)
        canvas = FigureCanvasAgg(self._figure)
        canvas.draw()
        layer = Image.frombuffer("RGBA", canvas.get_width_height(), bytes(canvas.buffer_rgba()))
        card.image.paste(layer, mask=layer)

        for tick, label in self._tick_labels.items():
            _, y = self._axes.transData.transform((0, tick))
            left = self._left - PADDING - measure_text_width(label)
            card.draw_text(left, CARD_HEIGHT - y - LINE_HEIGHT / 2, label, MUTED_COLOUR)
        last_label = f"step {self._history[-1][0]:,}"
        card.draw_text(self._right - measure_text_width(last_label), PLOT_BOTTOM + 10, last_label, MUTED_COLOUR)
        if len(self._history) > 1:
            card.draw_text(self._left, PLOT_BOTTOM + 10, f"step {self._history[0][0]:,}", MUTED_COLOUR)


def _compute_ticks(low: float, high: float) -> list[float]:
    """Return evenly spaced round values that enclose [low, high]."""
    from matplotlib.ticker import MaxNLocator

    high = high if high > low else low + 1
    # The locator gets a range from 0, since for any other its spacing depends on rcParams["axes.autolimit_mode"].
    spacing = float(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]).tick_values(0, high - low)[1])
    return [index * spacing for index in range(math.floor(low / spacing), math.ceil(high / spacing) + 1)]
