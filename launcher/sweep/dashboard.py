"""`python -m launcher dashboard`: a saved wandb view that compares a sweep's trials."""

import os
from pathlib import Path
from typing import Any

from launcher import console
from launcher.errors import UserError, first_line, optional_import
from launcher.settings.base import DEFAULT_PROJECT, Folder, Section, option
from launcher.settings.parse import parse
from launcher.storage import read_versioned
from launcher.sweep.command import FORMAT_VERSION, STATE

MACHINE = ("speed/tokens_per_second", "memory/peak_gib", "train/grad_norm", "train/learning_rate")


class DashboardSettings(Section):
    """Save a wandb dashboard that compares a sweep's trials."""

    sweep: Folder = option(..., "a sweep's folder")
    entity: str | None = option(None, "wandb user or team (default: the sweep's, or WANDB_ENTITY)")


def build_workspace(folder: Path, entity: str | None) -> Any:
    workspaces = optional_import("wandb_workspaces.workspaces", "wandb-workspaces")
    panels = optional_import("wandb_workspaces.reports.v2", "wandb-workspaces")
    if not (folder / STATE).is_file():
        raise UserError(f"{folder} holds no sweep. Name the folder that scripts/sweep.sh printed.")
    state = read_versioned(folder / STATE, FORMAT_VERSION)
    where, metric = state["wandb"], state["metric"]
    if not (entity := entity or where["entity"] or os.environ.get("WANDB_ENTITY")):
        raise UserError("Name your wandb user or team with --entity.")
    axes = [*map(panels.Config, state["varied"]), panels.SummaryMetric(metric)]
    comparison = [
        panels.ParallelCoordinatesPlot(columns=[panels.ParallelCoordinatesPlotColumn(axis) for axis in axes]),
        panels.BarPlot(title=metric, metrics=[metric]),
    ]
    sections = {"Comparison": comparison}
    curves = {"Learning": dict.fromkeys(("train/loss", *state.get("curves", [metric]))), "Machine": MACHINE}
    sections |= {title: [panels.LinePlot(title=n, x="step", y=[n]) for n in names] for title, names in curves.items()}
    return workspaces.Workspace(
        entity=entity,
        project=where["project"] or os.environ.get("WANDB_PROJECT", DEFAULT_PROJECT),
        name=where["group"],
        sections=[workspaces.Section(name=name, panels=members, is_open=True) for name, members in sections.items()],
        runset_settings=workspaces.RunsetSettings(filters=workspaces.And(workspaces.Metric("Group") == where["group"])),
    )


def main(argv: list[str]) -> None:
    settings = parse(DashboardSettings, argv, "python -m launcher dashboard", positionals=["sweep"])
    workspace = build_workspace(settings.sweep, settings.entity)
    try:
        console.say(f"Saved: {workspace.save().url}")
    except Exception as error:  # the client raises its own, requests' and plain errors alike
        raise UserError(f"wandb did not save the dashboard: {first_line(error)}. Run `wandb login`.") from error
