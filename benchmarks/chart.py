"""Draws the README's chart. The file's suffix chooses the format."""

import matplotlib
from matplotlib.figure import Figure

from benchmarks.results import figure

NAMES = {
    "engine": "Durable Actors",
    "restate": "Restate",
    "dbos": "DBOS (SQLite)",
    "temporal": "Temporal (dev server)",
}
PANELS = [
    ("chain", "activities/s", "Activities per second\nhigher is better"),
    ("latency", "p50 ms", "Median latency of 3 steps, ms\nlower is better"),
]
# There is no background. This grey has a contrast of over 4 with both white and near-black.
INK, OURS, THEIRS = "#757c85", "#2f81f7", "#959da5"
STYLE = {
    "font.size": 10,
    "text.color": INK,
    "ytick.color": INK,
    # Text stays text, and nothing varies but the figures, so the file is small and diffs well.
    "svg.fonttype": "none",
    "svg.hashsalt": "chart",
}


def draw(results, file):
    with matplotlib.rc_context(STYLE):
        chart = Figure(figsize=(8, 2.2), layout="constrained")
        panels = chart.subplots(1, len(PANELS), sharey=True)
        for axes, (workload, unit, title) in zip(panels, PANELS, strict=True):
            draw_bars(axes, results.medians(workload, unit))
            axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        panels[0].set_yticks(range(len(NAMES)), NAMES.values())
        panels[0].invert_yaxis()
        chart.savefig(file, transparent=True, metadata={"Date": None, "Creator": None})


def draw_bars(axes, medians):
    lengths = [medians.get(subject, 0) for subject in NAMES]
    colours = [OURS if subject == "engine" else THEIRS for subject in NAMES]
    labels = [figure(length) if length else "not measured" for length in lengths]
    axes.bar_label(axes.barh(range(len(NAMES)), lengths, 0.65, color=colours), labels, padding=4)
    axes.set(xticks=[], xlim=(0, 1.25 * max(lengths) or 1), frame_on=False)
    axes.tick_params(length=0, pad=8)
