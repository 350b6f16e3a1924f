"""`python -m launcher sweep`: validate every trial, divide the pool, run the trials and rank them."""

import argparse
import json
import signal
from pathlib import Path

from launcher import console, run_folder
from launcher.errors import Stop, UserError, optional_import
from launcher.launch.outer import Outer
from launcher.launch.plan import Plan, make_plan
from launcher.recipe import load_recipe
from launcher.settings.parse import Parser, with_underscores
from launcher.sweep import search
from launcher.sweep.agent import MODULE_COMMAND, default_program
from launcher.sweep.pool import Pool, divide
from launcher.sweep.ranking import goal_of
from launcher.sweep.runner import Sweep
from launcher.sweep.spec import load_spec


def _arguments(argv: list[str]) -> tuple[Path, argparse.Namespace, list[str]]:
    parser = Parser(
        prog="scripts/sweep.sh",
        usage="%(prog)s [SPEC.yaml] [flags]",
        description="Run a wandb sweep spec here; by default a small shipped one. Other flags apply to every trial.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--output_dir", "--output-dir", type=Path, help="the sweep's folder (default: one under runs/, by the spec)")
    add("--gpu_ids", "--gpu-ids", help="the pool: 0,1,2,3 or all or auto:4 (default: the config's, or one GPU)")
    add("--gpus_per_trial", "--gpus-per-trial", type=int, help="default: the config's process count, or 1")
    add("--count", type=int, help="the number of trials; wins over the spec's run_cap")
    add("--dry_run", "--dry-run", action="store_true", help="validate and list the trials")
    has_spec = bool(argv) and not argv[0].startswith("-")
    own, flags = parser.parse_known_args(argv[has_spec:])
    for name in ("gpus_per_trial", "count"):
        if getattr(own, name) is not None and getattr(own, name) < 1:
            parser.error(f"--{name} must be at least 1")
    if "--overwrite" in flags:
        parser.error("A sweep is continued, never overwritten. For a fresh one, use another --output_dir")
    if not (path := Path(argv[0]) if has_spec else load_recipe(default_program()).sweep):
        parser.error("name a spec")
    return path, own, [flag for flag in flags if flag != "--resume"]


def _open(path: Path, own: argparse.Namespace, flags: list[str]) -> Sweep:
    spec = load_spec(path, own.count)
    named = {with_underscores(flag)[2:].partition("=")[0] for flag in flags if flag.startswith("--")}
    # A flag after the spec wins; a parameter that it overrides is no longer swept.
    spec = spec.model_copy(update={"parameters": {n: p for n, p in spec.parameters.items() if n not in named}})
    folder = own.output_dir or Path("runs", f"sweep-{path.stem}-{spec.identity(flags)[:6]}")
    sweep, metric = Sweep(spec, flags, folder.absolute()), spec.metric
    if "goal" not in metric.model_fields_set and goal_of(metric.name, sweep.recipe.settings.GOALS) == "maximize":
        raise UserError(f"{path} gives {metric.name} no goal, so wandb would minimise it. Add `goal: maximize`.")
    if spec.method == "bayes":
        optional_import("optuna", "optuna")
    if not spec.command and not spec.program.endswith(".py"):
        console.say(f"For `wandb agent`, this spec also needs the line: command: {json.dumps(MODULE_COMMAND)}")
    return sweep


def _slots(sweep: Sweep, own: argparse.Namespace, outer: Outer) -> list[Plan]:
    first = sweep.first
    is_placed = bool(first.config or first.gpu_ids or outer.config_file or outer.flags)
    per_trial = own.gpus_per_trial or (make_plan(first, outer).processes if is_placed else 1)
    ids = own.gpu_ids or (f"auto:{per_trial}" if per_trial > 1 and not is_placed else None)
    whole = make_plan(sweep.settings(sweep.known[0], f"--gpu_ids={ids}") if ids else first, outer)
    return divide(whole, per_trial, named=bool(ids) or whole.processes > 1)


def _launch_flags(slot: Plan, sweep: Sweep, outer: Outer) -> list[str]:
    """What starts a single run as a slot did."""
    flags = [f"--gpu_ids=auto:{slot.processes}"] if slot.processes > 1 else []
    if not sweep.first.config and outer.config_file:
        flags.append(f"--config={outer.config_file}")
    if not sweep.first.config and "mixed_precision" in outer.flags:
        flags.append(f"--precision={slot.precision(sweep.first.precision)}")
    return flags


def _interrupt(number: int, _: object) -> None:
    raise Stop("The sweep was interrupted. The same command continues it.", 128 + number)


def main(argv: list[str]) -> None:
    path, own, flags = _arguments(argv)
    sweep = _open(path, own, flags)
    outer = sweep.command.outer()
    plans = _slots(sweep, own, outer)
    slots = f"{len(plans)} slot(s) of {plans[0].processes} {'GPU(s)' if plans[0].gpus else 'CPU rank(s)'}"
    console.say(f"{search.trial_count(sweep.spec)} trials on {slots}, in {sweep.folder}")
    if own.dry_run:
        console.say("\n".join(sweep.label(values) for values in sweep.known if sweep.spec.method != "bayes"))
        return

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    with run_folder.lock(sweep.folder):
        with Pool(plans, outer.environment) as pool:
            sweep.load()
            sweep.run(pool)
        sweep.conclude(_launch_flags(plans[0], sweep, outer))
