"""What `RewardModel` needs to train and evaluate through the launcher, and to have a name of its own."""

import gc
import itertools
from importlib import resources
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch

from launcher.api import run
from launcher.errors import UserError
from launcher.launch import gpus

RECIPE = "recipes.reward"
_named: WeakValueDictionary[str, Any] = WeakValueDictionary()


def unused_name(model: object) -> str:
    """reward_model, then reward_model_2 and so on. A model's name is free again once the model is gone."""
    gc.collect()  # so that a trainer's ranks agree on which are gone
    names = itertools.chain(["reward_model"], (f"reward_model_{number}" for number in itertools.count(2)))
    return next(name for name in names if _named.setdefault(name, model) is model)


def _devices() -> dict[int, torch.device]:
    """The cards that this process sees, by their numbers in nvidia-smi."""
    seen = {str(torch.cuda.get_device_properties(n).uuid): n for n in range(torch.cuda.device_count())}
    cards = {gpu.index: seen.get(gpu.uuid.removeprefix("GPU-")) for gpu in gpus.inventory()}
    return {index: torch.device("cuda", number) for index, number in cards.items() if number is not None}


def train(rows: Any, settings: dict[str, Any]) -> tuple[Path, torch.device | None]:
    """The run's folder, and a device that it was trained on."""
    data = settings.get("data") or {}
    if rows is None or "train" in data or "data.train" in settings or settings.get("dry_run"):
        raise UserError('fit trains on the rows of its first argument. For more, use launcher.run("recipes.reward").')
    summary = run(RECIPE, **settings | {"data": {**data, "train": rows}})
    return summary.folder, _devices().get(summary["gpus"][0]) if summary["gpus"] else torch.device("cpu")


def evaluate(origin: dict[str, Any], device: torch.device, rows: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """`origin` says how the model was loaded. It is measured on its own device, unless the settings name others."""
    if not settings.keys() & {"gpu_ids", "config"}:
        if device.type == "cpu":
            origin = origin | {"config": resources.files("accelerate_configs") / "cpu.yaml"}
        else:
            own = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
            origin = origin | {"gpu_ids": [index for index, found in _devices().items() if found == own]}
    if Path(settings.get("output") or "figures.json").suffix != ".json":
        raise UserError("evaluate returns the figures that it writes, so `output` must end with .json.")
    figures: dict[str, Any] = run(RECIPE, "evaluate", **origin | settings, file=rows)
    return figures
