"""A sweep's report.html: the leaderboard and the trials' curves. It needs no network and runs no script."""

import io
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

lazy import jinja2
lazy import matplotlib
lazy from matplotlib.figure import Figure

from launcher import console
from launcher.run_folder import REPORT
from launcher.storage import atomic
from launcher.sweep.curves import Curve, Point, read_curves
from launcher.sweep.state import State

GENERATOR = "reward-launcher sweep"
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#882255")
GREY, MOST_DRAWN, MOST_CHARACTERS = "#c8c8c8", 40, 200
STYLE = frozendict({"svg.fonttype": "none", "text.parse_math": False, "font.size": 9})


def write(
    folder: Path, state: State, table: Sequence[Sequence[Any]], labels: dict[Path, str], failures: Sequence[Any]
) -> None:
    """`labels` names the finished trials, the best first."""
    path = folder / REPORT
    if path.exists() and GENERATOR.encode() not in path.read_bytes():
        console.say(f"The sweep did not write {path}, so it stays. Move it to get the sweep's page.")
        return
    colours = dict(zip(list(labels)[:MOST_DRAWN], itertools.chain(COLOURS, itertools.repeat(GREY)), strict=False))
    template = jinja2.Template((Path(__file__).parent / "page.html.jinja").read_text(), autoescape=True)
    page = template.render(
        generator=GENERATOR,
        title=folder.name,
        state=state,
        table=[[console.number(cell)[:MOST_CHARACTERS] for cell in row] for row in table],
        legend=[(colours[run], run.name, labels[run], (run / REPORT).exists()) for run in colours],
        undrawn=len(labels) - len(colours),
        plots=[_plot(curve, colours) for curve in read_curves(colours, state)],
        failures=failures,
    )
    with atomic(path) as draft:
        draft.write_text(page, encoding="utf-8")
    console.say(f"Curves: {path}")


def _with_breaks(points: list[Point]) -> list[Point]:
    """A run may pass along its axis several times, as a fit does once for each layer."""
    direction = points[1][0] - points[0][0] if len(points) > 1 else 0
    line = points[:1]
    for before, point in itertools.pairwise(points):
        line += [(math.nan, math.nan), point] if (point[0] - before[0]) * direction < 0 else [point]
    return line


def _plot(curve: Curve, colours: dict[Path, str]) -> str:
    style: Any = dict(STYLE)
    with matplotlib.rc_context(style):
        figure, svg = Figure(figsize=(5, 3.2)), io.StringIO()
        axes = figure.add_axes((0.14, 0.15, 0.83, 0.75))
        axes.spines[["top", "right"]].set_visible(False)
        for place, (run, points) in reversed(list(enumerate(curve.points.items(), 1))):  # the best on top
            if curve.is_line and len(points) == 1:  # a fitted head among trials that take steps
                axes.axhline(points[0][1], color=colours[run], linewidth=1.2, linestyle="--")
                continue
            xs, ys = zip(*_with_breaks(points), strict=True) if curve.is_line else ([place], [points[0][1]])
            axes.plot(xs, ys, color=colours[run], linewidth=1.2, marker="o" if len(points) < 12 else "", markersize=4)
        axes.set(title=curve.name, xlabel=curve.axis if curve.is_line else "trials, the best first")
        if not curve.is_line:
            axes.set_xticks([])
        elif curve.has_log_axis:
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")  # the usual one writes TeX
            axes.minorticks_off()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return "<svg" + svg.getvalue().partition("<svg")[2]
