"""Ranking runs, with seeds of one setting grouped and intervals shown."""

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher import console, run_folder, storage
from launcher.errors import UserError
from launcher.settings.base import Goal, flatten
from launcher.settings.parse import Parser, read_yaml
from launcher.sweep.spec import Metric

# Student's t at 97.5%, by degrees of freedom; beyond the table 2.2 errs on the wide side.
T_975 = frozendict({1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 7: 2.36, 8: 2.31, 9: 2.26, 10: 2.23})


@dataclass(frozen=True)
class Entry:
    settings: dict[str, Any]
    folders: list[Path]  # one per seed, best first
    value: float
    radius: tuple[float, float] | None  # of the 95% interval, below and above


def figures(folder: Path) -> dict[str, float]:
    summary = run_folder.read_summary(folder) or {}
    return {
        name: value
        for name, value in (summary.get("metrics", {}) | summary.get("best", {})).items()
        if value is not None
    }


def rank(folders: Sequence[Path], metric: Metric) -> list[Entry]:
    name, sign = metric.name, -1 if metric.goal == "maximize" else 1
    groups: dict[str, list[tuple[Path, dict[str, float]]]] = {}
    for folder in folders:
        settings = flatten(read_yaml(folder / run_folder.SETTINGS))
        shared = {key: value for key, value in settings.items() if key != "seed" and not key.startswith("wandb.")}
        groups.setdefault(json.dumps(shared), []).append((folder, figures(folder)))
    entries = []
    for key, runs in groups.items():
        runs.sort(key=lambda run: sign * run[1][name])
        values = [found[name] for _, found in runs]
        mean, radii = statistics.fmean(values), []
        # Validation rows are a sample, and so are seeds. The two errors are independent.
        if all(f"{name}_low" in found for _, found in runs):
            low, high = (statistics.fmean(found[f"{name}_{end}"] for _, found in runs) for end in ("low", "high"))
            radii.append((mean - low, high - mean))
        if len(runs) > 1:
            across = T_975.get(len(runs) - 1, 2.2) * statistics.stdev(values) / math.sqrt(len(runs))
            radii.append((across, across))
        radius = (math.hypot(*(r[0] for r in radii)), math.hypot(*(r[1] for r in radii))) if radii else None
        entries.append(Entry(json.loads(key), [folder for folder, _ in runs], mean, radius))
    return sorted(entries, key=lambda entry: sign * entry.value)


def as_table(entries: Sequence[Entry], metric: Metric) -> tuple[list[str], list[list[Any]]]:
    names = dict.fromkeys(name for entry in entries for name in entry.settings)
    differing = [n for n in names if any(entry.settings.get(n) != entries[0].settings.get(n) for entry in entries)]
    rows = []
    for place, entry in enumerate(entries, 1):
        low, high = (entry.value - entry.radius[0], entry.value + entry.radius[1]) if entry.radius else ("", "")
        verdict = "best" if place == 1 else "unknown"
        if place > 1 and entry.radius and entries[0].radius:
            noise = math.hypot(max(entry.radius), max(entries[0].radius))
            verdict = "within noise" if abs(entry.value - entries[0].value) <= noise else "worse"
        settings = [entry.settings.get(name) for name in differing]
        shown = [",".join(map(str, value)) if isinstance(value, list) else value for value in settings]
        runs = " ".join(folder.name for folder in entry.folders)
        rows.append([place, entry.value, low, high, verdict, *shown, len(entry.folders), runs])
    return ["rank", metric.name, "95% low", "95% high", "against best", *differing, "seeds", "runs"], rows


def write_csv(path: Path, headers: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    with storage.atomic(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        storage.write_csv(file, [headers, *rows])


def main(argv: list[str]) -> None:
    parser = Parser(prog="python -m launcher compare", description="Rank runs, showing the settings that differ.")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="run folders, or folders of runs")
    parser.add_argument("--metric", help="default: the most telling one that all the runs have")
    parser.add_argument("--goal", choices=["minimize", "maximize"], help="default: as the recipe declares it")
    parser.add_argument("--output", type=Path, help="also write the table to this CSV file")
    arguments = parser.parse_args(argv)
    found: dict[Path, dict[str, float]] = {}
    for named in arguments.runs:
        summaries = [*named.glob(run_folder.SUMMARY)] or sorted(named.glob(f"*/{run_folder.SUMMARY}"))
        if not summaries:
            raise UserError(f"{named} is no run, and holds none. Name run folders.")
        found |= {summary.parent: figures(summary.parent) for summary in summaries}
    finished = [values for values in found.values() if values]
    goals = {name: goal for folder in found for name, goal in run_folder.read_goals(folder).items()}
    shared = (name for name in (*goals, "train/loss") if all(name in values for values in finished))
    name = arguments.metric or next(shared, "validation/loss")
    if left_out := [str(folder) for folder, values in found.items() if name not in values]:
        if len(left_out) == len(found):
            raise UserError(
                f"No finished run has {name}. Choose a --metric: {', '.join(finished[0]) if finished else 'none'}."
            )
        console.say(f"Left out, being unfinished or without {name}: {', '.join(left_out)}")
    # What holds for validation/x holds for train/x and best/validation/x too.
    declared = {other.rpartition("/")[2]: goal for other, goal in goals.items()}.get(name.rpartition("/")[2])
    by_name: Goal = "minimize" if "loss" in name or "error" in name else "maximize"
    metric = Metric(name=name, goal=arguments.goal or declared or by_name)
    headers, rows = as_table(rank([folder for folder in found if name in found[folder]], metric), metric)
    console.show_table(headers, rows)
    if arguments.output:
        write_csv(arguments.output, headers, rows)
