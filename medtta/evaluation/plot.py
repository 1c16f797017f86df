"""The comparison's plot."""

import io
import textwrap
from collections.abc import Sequence
from itertools import cycle

from matplotlib.figure import Figure

MOST_SCANNERS = 40
# Okabe and Ito's palette, with a marker for each colour
STYLES = (
    ("#555555", "o"),
    ("#D55E00", "s"),
    ("#0072B2", "^"),
    ("#009E73", "D"),
    ("#E69F00", "v"),
    ("#CC79A7", "P"),
    ("#56B4E9", "X"),
    ("#000000", "*"),
)


def plot_dice(points: Sequence[tuple[str, str, float, float, float]]) -> bytes:
    """A PNG, from (method, scanner, Dice, low, high). Of many scanners it shows the last, which end with their mean."""
    methods = list(dict.fromkeys(point[0] for point in points))
    scanners = list(dict.fromkeys(point[1] for point in points))[-MOST_SCANNERS:]
    figure = Figure(figsize=(9, 1.4 + 0.17 * (len(methods) + 1) * len(scanners)), layout="constrained")
    axes = figure.subplots()
    for index, (method, (colour, marker)) in enumerate(zip(methods, cycle(STYLES))):
        _, names, dice, low, high = zip(*(it for it in points if it[0] == method and it[1] in scanners), strict=True)
        places = [scanners.index(name) + (index + 1) / (len(methods) + 1) - 0.5 for name in names]
        axes.hlines(places, low, high, colour)
        axes.plot(dice, places, marker, color=colour, label=method)
    labels = [textwrap.fill(name, 28, max_lines=3) for name in scanners]
    axes.set_yticks(range(len(scanners)), labels, parse_math=False)
    axes.set(xlabel="Dice, with its 95% interval", ylim=(len(scanners) - 0.5, -0.5))
    axes.grid(axis="x", alpha=0.3)
    for boundary in range(1, len(scanners)):
        axes.axhline(boundary - 0.5, color="#cccccc", linewidth=0.8)
    figure.legend(loc="outside upper center", ncols=len(methods), frameon=False)
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=110)
    return content.getvalue()
