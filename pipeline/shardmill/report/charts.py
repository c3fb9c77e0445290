"""The report's charts, as SVG images. Users' names appear only in the page's own legend, never inside an image."""

import base64
import io
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from shardmill.progress import brief

COLOURS = ("#3b6fb6", "#e8913a", "#4a9e6b", "#c8504f", "#8b6bb8", "#46a5b3", "#b5a23a", "#d076a8", "#8a6a55", "#7c8794")
STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa3ad",
    "font.size": 11,
    "svg.hashsalt": "shardmill",
}


class _Charts(dict[str, str]):
    @contextmanager
    def draw(self, name: str, x_label: str, y_label: str, x_log: bool = False, y_log: bool = False) -> Iterator[Any]:
        with matplotlib.rc_context(STYLE):
            figure = Figure(figsize=(5.4, 3.2), layout="constrained")
            axes = figure.subplots()
            axes.set(
                xlabel=x_label, ylabel=y_label, xscale="log" if x_log else "linear", yscale="log" if y_log else "linear"
            )
            for axis, log in ((axes.xaxis, x_log), (axes.yaxis, y_log)):
                if log:
                    axis.set(
                        major_formatter=FuncFormatter(lambda value, _: brief(value)), minor_formatter=NullFormatter()
                    )
            yield axes
            image = io.BytesIO()
            figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
        self[name] = "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def colours(figures: dict[str, Any]) -> dict[str, str]:
    return dict(zip(figures["sources"], itertools.cycle(COLOURS)))


def draw_charts(figures: dict[str, Any]) -> dict[str, str]:
    """Data addresses, by name."""
    charts, colour, mixture = _Charts(), colours(figures), figures["mixture"]
    with charts.draw("mixture", "shard", "share of tokens") as axes:
        shares = np.array(list(mixture["per_shard"].values()))
        edges, tops = np.arange(shares.shape[1] + 1) * mixture["shards_per_bar"] - 0.5, np.cumsum(shares, axis=0)
        for name, share, top in zip(colour, shares, tops, strict=True):
            axes.stairs(top, edges, baseline=top - share, fill=True, color=colour[name])
        for first in mixture["phase_starts"].values():
            axes.axvline(first - 0.5, color="black", linestyle="--", linewidth=1)
        for asked in () if figures["phases"] else np.cumsum(list((mixture["asked"] or {}).values()))[:-1]:
            axes.axhline(asked, color="black", linestyle="--", linewidth=1)
        axes.set(xlim=(edges[0], edges[-1]), ylim=(0, 1))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    with charts.draw("lengths", "tokens in a document", "share of its source's documents", x_log=True) as axes:
        for name, counts in figures["lengths"]["counts"].items():
            axes.stairs(
                np.array(counts) / max(1, sum(counts)), figures["lengths"]["edges"], color=colour[name], linewidth=1.8
            )
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    with charts.draw("frequency", "rank", "occurrences", x_log=True, y_log=True) as axes:
        axes.plot(figures["frequency"]["ranks"], figures["frequency"]["counts"], color="#33404d")
    if curve := figures["compression"]:
        with charts.draw("compression", "vocabulary size", "bytes per token", x_log=True) as axes:
            axes.plot(curve["sizes"], curve["bytes_per_token"], color="#33404d")
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.grid(alpha=0.3)
    with charts.draw("time", "seconds", "") as axes:
        bars = axes.barh(list(figures["seconds"])[::-1], list(figures["seconds"].values())[::-1], color="#7c8794")
        axes.bar_label(bars, fmt="%.1f", padding=3)
    return charts
