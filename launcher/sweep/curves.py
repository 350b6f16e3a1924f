"""What a sweep's trials really logged, and against which axis. The page and the dashboard plot only that."""

import fnmatch
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from launcher import run_folder
from launcher.sweep.state import State

STEP = "step"
MACHINE = ("speed/", "memory/", "train/grad_norm", "train/learning_rate")
MOST_POINTS = 400
Point = tuple[float, float]


@dataclass
class Curve:
    name: str
    axis: str
    points: dict[Path, list[Point]] = field(default_factory=dict)  # by run

    @property
    def is_machine(self) -> bool:
        return self.name.startswith(MACHINE)

    @property
    def is_line(self) -> bool:
        """A fitted head logs its validation figures once."""
        return any(len(points) > 1 for points in self.points.values())

    @property
    def has_log_axis(self) -> bool:
        places = [x for points in self.points.values() for x, _ in points]
        return self.axis != STEP and 0 < 100 * min(places) < max(places)


def _history(folder: Path) -> Iterable[dict[str, float | None]]:
    with suppress(FileNotFoundError), (folder / run_folder.METRICS).open() as file:
        yield from (json.loads(line) for line in file if line.endswith("\n"))  # a live run may be amid a line


def _thinned(points: list[Point]) -> list[Point]:
    """Means of neighbours, so that a long run takes no more room than a short one."""
    size = -(-len(points) // MOST_POINTS)
    parts = (points[start : start + size] for start in range(0, len(points), size))
    return [(part[-1][0], sum(y for _, y in part) / len(part)) for part in parts]


def read_curves(folders: Iterable[Path], state: State) -> list[Curve]:
    """The sweep's metric first, then what the recipe judges runs by, then the machine's figures."""
    curves: dict[str, Curve] = {}
    first = state.metric.removeprefix("best/")
    for folder in folders:
        measures = {name.rpartition("/")[2] for name in ("loss", *run_folder.read_goals(folder))}
        logged: dict[str, list[dict[str, float | None]]] = {}
        for row in _history(folder):
            for name in row:
                logged.setdefault(name, []).append(row)
        for name, rows in logged.items():
            axis = next((axis for pattern, axis in state.axes.items() if fnmatch.fnmatchcase(name, pattern)), STEP)
            # On an axis of its own, a measure may come with a prefix, as in fit/cv_loss.
            is_measure = name.rpartition("/")[2] in measures or (axis != STEP and name.endswith((*measures,)))
            if is_measure or name == first or name.startswith(MACHINE):
                points = [(x, y) for row in rows if (x := row.get(axis)) is not None and (y := row[name]) is not None]
                if points:
                    curves.setdefault(name, Curve(name, axis)).points[folder] = _thinned(points)
    return sorted(curves.values(), key=lambda curve: (curve.name != first, curve.is_machine))
