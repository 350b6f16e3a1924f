"""The leaderboard's table, and `python -m launcher compare`, which shows it for any runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from launcher import console, run_folder, storage
from launcher.errors import UserError
from launcher.settings.base import Goal
from launcher.settings.parse import Parser
from launcher.sweep.ranking import Entry, figures, goal_of, rank, verdict
from launcher.sweep.spec import Metric
from launcher.sweep.state import State


def as_table(entries: Sequence[Entry], metric: Metric) -> tuple[list[str], list[list[Any]]]:
    names = dict.fromkeys(name for entry in entries for name in entry.settings)
    differing = [n for n in names if any(entry.settings.get(n) != entries[0].settings.get(n) for entry in entries)]
    folders = [folder for entry in entries for folder in entry.folders]
    names_differ = len({folder.name for folder in folders}) == len(folders)  # two sweeps both have a trial-000
    rows = []
    for place, entry in enumerate(entries, 1):
        outcome, p_value = verdict(entries[0], entry)
        judged = [*(entry.interval(metric.name) or ("", "")), outcome, "" if p_value is None else p_value]
        settings = [entry.settings.get(name) for name in differing]
        shown = [",".join(map(str, value)) if isinstance(value, list) else value for value in settings]
        runs = " ".join(
            folder.name if names_differ else f"{folder.parent.name}/{folder.name}" for folder in entry.folders
        )
        rows.append([place, entry.value, *judged, *shown, entry.seeds, runs])
    return ["rank", metric.name, "95% low", "95% high", "against best", "paired p", *differing, "seeds", "runs"], rows


def write_csv(path: Path, headers: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    with storage.atomic(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        storage.write_csv(file, [headers, *rows])


def _runs_in(named: Path) -> list[Path]:
    summaries = [*named.glob(run_folder.SUMMARY)] or sorted(named.glob(f"*/{run_folder.SUMMARY}"))
    if not summaries:
        raise UserError(f"{named} is no run, and holds none. Name run folders.")
    return [summary.parent.resolve() for summary in summaries]  # a sweep's `best` is one of its trials


def _choose_metric(found: dict[Path, dict[str, float]], name: str | None, goal: Goal | None) -> Metric:
    finished = [values for values in found.values() if values]
    declared = {name: goal for folder in found for name, goal in run_folder.read_goals(folder).items()}
    sweeps = filter(None, map(State.read, dict.fromkeys(folder.parent for folder in found)))
    swept = {sweep.metric: sweep.goal for sweep in sweeps}
    candidates = (*swept, *declared, "train/loss")
    name = name or next((n for n in candidates if all(n in values for values in finished)), "validation/loss")
    if not any(name in values for values in finished):
        choices = ", ".join(finished[0]) if finished else "none"
        raise UserError(f"No finished run has {name}. Choose a --metric: {choices}.")
    return Metric(name=name, goal=goal or swept.get(name) or goal_of(name, declared) or "maximize")


def main(argv: list[str]) -> None:
    parser = Parser(prog="python -m launcher compare", description="Rank runs, showing the settings that differ.")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="run folders, or folders of runs")
    parser.add_argument("--metric", help="default: their sweep's, or the most telling one that all the runs have")
    parser.add_argument("--goal", choices=["minimize", "maximize"], help="default: the sweep's, or the recipe's")
    parser.add_argument("--output", type=Path, help="also write the table to this CSV file")
    arguments = parser.parse_args(argv)
    found = {folder: figures(folder) for named in arguments.runs for folder in _runs_in(named)}
    metric = _choose_metric(found, arguments.metric, arguments.goal)
    if left_out := [str(folder) for folder, values in found.items() if metric.name not in values]:
        console.say(f"Left out, being unfinished or without {metric.name}: {', '.join(left_out)}")
    headers, rows = as_table(rank([folder for folder in found if metric.name in found[folder]], metric), metric)
    console.show_table(headers, rows)
    if arguments.output:
        write_csv(arguments.output, headers, rows)
