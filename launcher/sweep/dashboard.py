"""`python -m launcher dashboard`: a saved wandb view that compares a sweep's trials."""

import os
import re
from pathlib import Path
from typing import Any

from launcher import console, private_apis
from launcher.errors import UserError, first_line, optional_import
from launcher.settings.base import DEFAULT_PROJECT, Folder, Section, option
from launcher.settings.parse import parse
from launcher.sweep.curves import Curve, read_curves
from launcher.sweep.state import State


class DashboardSettings(Section):
    """Save a wandb dashboard that compares a sweep's trials."""

    sweep: Folder = option(..., "a sweep's folder")
    entity: str | None = option(None, "wandb user or team (default: the sweep's, or WANDB_ENTITY)")


def _panel(panels: Any, curve: Curve) -> Any:
    if curve.is_line:
        return panels.LinePlot(title=curve.name, x=curve.axis, y=[curve.name], log_x=curve.has_log_axis)
    return panels.BarPlot(title=curve.name, metrics=[curve.name])


def build_workspace(folder: Path, entity: str | None) -> Any:
    if not (state := State.read(folder)):
        raise UserError(f"{folder} holds no sweep. Name the folder that scripts/sweep.sh printed.")
    if not (entity := entity or state.wandb["entity"] or os.environ.get("WANDB_ENTITY")):
        raise UserError("Name your wandb user or team with --entity.")
    if not (finished := [folder / trial.folder_name for trial in state.trials if trial.status == "finished"]):
        raise UserError(f"The panels follow what trials log, and none in {folder} has finished. Wait for the first.")
    workspaces = optional_import("wandb_workspaces.workspaces", "wandb-workspaces")
    panels = optional_import("wandb_workspaces.reports.v2", "wandb-workspaces")
    result, curves, group = panels.SummaryMetric(state.metric), read_curves(finished, state), state.wandb["group"]
    columns = [
        *(private_apis.wandb_config_column(panels, name) for name in state.varied),
        panels.ParallelCoordinatesPlotColumn(result),
    ]
    sections = {
        "Comparison": [
            panels.ParallelCoordinatesPlot(columns=columns),
            panels.BarPlot(title=state.metric, metrics=[state.metric]),
        ],
        "Learning": [_panel(panels, c) for c in curves if not c.is_machine and (c.is_line or c.name != state.metric)],
        "Machine": [_panel(panels, curve) for curve in curves if curve.is_machine],
    }
    return workspaces.Workspace(
        entity=entity,
        project=state.wandb["project"] or os.environ.get("WANDB_PROJECT", DEFAULT_PROJECT),
        name=re.sub(r"[^\w.\-]", " ", group),  # wandb refuses symbols, even = and +
        sections=[
            workspaces.Section(name=name, panels=shown, is_open=True) for name, shown in sections.items() if shown
        ],
        runset_settings=workspaces.RunsetSettings(filters=workspaces.And(workspaces.Metric("Group") == group)),
    )


def main(argv: list[str]) -> None:
    settings = parse(DashboardSettings, argv, "python -m launcher dashboard", positionals=["sweep"])
    workspace = build_workspace(settings.sweep, settings.entity)
    try:
        console.say(f"Saved: {workspace.save().url}")
    except Exception as error:  # the client raises its own, requests' and plain errors alike
        raise UserError(f"wandb did not save the dashboard: {first_line(error)}. Run `wandb login`.") from error
