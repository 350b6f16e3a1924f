"""One sweep YAML means the same here and under `wandb agent`."""

import json
import math
from collections import Counter

import pytest
import yaml
from helpers import CAUSAL, REWARD
from scipy import stats
from wandb.sdk.launch.sweeps.utils import create_sweep_command, create_sweep_command_args

from launcher.errors import UserError
from launcher.recipe import load_recipe
from launcher.sweep import command, search
from launcher.sweep.distributions import Parameter
from launcher.sweep.runner import Sweep
from launcher.sweep.spec import Spec

PYTHON = ["${env}", "python", "-m", "${program}"]
NESTED = {
    "train": {"parameters": {"learning_rate": {"value": 1e-5}, "max_steps": {"value": None}}},
    "train.keep_best": {"value": False},
    "train.gradient_checkpointing": {"value": True},
    "lora": {"values": [{"rank": 4, "targets": ["q_proj", "v_proj"]}]},
    "loss": {"parameters": {"weights": {"parameters": {"verbosity": {"value": -0.5}}}}},
    "model": {"parameters": {"quantization": {"value": None}, "chat_template": {"value": "{{ 'a' }}\n\"b\" \\"}}},
}
SERVED = {  # what wandb's service sends an agent for it
    "train": {"learning_rate": 1e-5, "max_steps": None},
    "train.keep_best": False,
    "train.gradient_checkpointing": True,
    "lora": {"rank": 4, "targets": ["q_proj", "v_proj"]},
    "loss": {"weights": {"verbosity": -0.5}},
    "model": {"quantization": None, "chat_template": "{{ 'a' }}\n\"b\" \\"},
}


def dry_run(folder, *flags, **spec):
    spec = {"program": REWARD, "method": "grid", "parameters": {"seed": {"values": [0, 1]}}} | spec
    (folder / "spec.yaml").write_text(yaml.safe_dump(spec, sort_keys=False))
    command.main([str(folder / "spec.yaml"), "--dry_run", *flags])


@pytest.mark.parametrize(
    ("parameter", "middle"),
    [
        ({"min": 1, "max": 3}, 2),
        ({"min": 0.0, "max": 1.0}, 0.5),
        ({"distribution": "log_uniform_values", "min": "1e-5", "max": 1e-3}, 1e-4),
        ({"distribution": "log_uniform", "min": -1, "max": 1}, 1),
        ({"distribution": "q_uniform", "min": 0, "max": 30, "q": 8}, 16),
        ({"distribution": "q_uniform", "min": 0, "max": 0.6, "q": 0.1}, 0.3),
        ({"distribution": "normal", "mu": 3}, 3),
        ({"values": ["a", "b", "c"], "probabilities": [0.6, 0.2, 0.2]}, "a"),
        ({"distribution": "categorical_w_probabilities", "values": ["a", "b"], "probabilities": [0.1, 0.9]}, "b"),
        ({"value": None}, None),
    ],
)
def test_middles(parameter, middle):
    assert Parameter(**parameter).at(0.5) == middle


@pytest.mark.parametrize(
    ("name", "shape", "reference"),
    [
        ("uniform", {"min": 0.9999, "max": 0.99999}, stats.uniform(0.9999, 0.00009)),
        ("log_uniform", {"min": -9, "max": -2}, stats.loguniform(math.exp(-9), math.exp(-2))),
        ("log_uniform_values", {"min": 2, "max": 900}, stats.loguniform(2, 900)),
        ("inv_log_uniform", {"min": 2, "max": 9}, stats.loguniform(math.exp(-9), math.exp(-2))),
        ("inv_log_uniform_values", {"min": 0.01, "max": 5}, stats.loguniform(0.01, 5)),
        ("normal", {"mu": -3, "sigma": 2}, stats.norm(-3, 2)),
        ("log_normal", {"mu": 1, "sigma": 2}, stats.lognorm(2, scale=math.e)),
        ("beta", {"a": 2, "b": 5}, stats.beta(2, 5)),
    ],
)
def test_distributions_and_their_q_forms(name, shape, reference):
    q = float(f"{reference.std() / 5:.1g}")
    for unit in (0.001, 0.1, 0.43, 0.8, 0.999):
        assert reference.cdf(Parameter(distribution=name, **shape).at(unit)) == pytest.approx(unit, abs=1e-3)
        if not name.startswith("inv_"):
            quantised = Parameter(distribution=f"q_{name}", q=q, **shape).at(unit)
            assert quantised == pytest.approx(round(reference.ppf(unit) / q) * q)


def test_a_grid_takes_ranges_as_wandb_does():
    assert Parameter(min=1, max=3).grid() == [1, 2, 3]
    assert Parameter(distribution="q_uniform", min=0.1, max=0.4, q=0.1).grid() == [0.1, 0.2, 0.3]
    assert Parameter(distribution="q_uniform", min=4, max=21, q=8).grid() == [4, 12, 20]


@pytest.mark.parametrize(("goal", "sign"), [("minimize", 1), ("maximize", -1)])
def test_bayes_closes_in_on_the_optimum_and_random_is_repeatable(goal, sign):
    spec = Spec(method="bayes", run_cap=30, metric={"goal": goal}, parameters={"x": {"min": 0.0, "max": 1.0}})
    done = []
    for _ in range(30):
        done.append(search.suggest(spec, done))
        done[-1].result = sign * abs(done[-1].values["x"] - 0.8)
    assert sum(abs(trial.result) for trial in done[-10:]) < sum(abs(trial.result) for trial in done[:10]) / 2
    spec = spec.model_copy(update={"method": "random"})
    assert list(search.known_in_advance(spec)) == list(search.known_in_advance(spec))


def test_bayes_starts_from_the_probabilities_and_avoids_what_fails():
    parameters = {"x": {"values": ["likely", "rare", "never"], "probabilities": [0.97, 0.03, 0]}}
    spec, done = Spec(method="bayes", run_cap=30, parameters=parameters | {"y": {"values": ["fails", "works"]}}), []
    for number in range(30):
        done.append(trial := search.suggest(spec, done))
        trial.status, trial.result = ("failed", None) if trial.values["y"] == "fails" else ("finished", number % 7)
    assert Counter(trial.values["x"] for trial in done[:10])["likely"] >= 9
    assert all(trial.values["x"] != "never" for trial in done)
    assert sum(trial.status == "failed" for trial in done[10:]) <= 5


@pytest.mark.parametrize(
    "macro",
    [
        *(["${args}"], ["${args_no_equals}"], ["${args_no_boolean_flags}"]),
        *(["--settings", "${args_json}"], ["--settings", "${args_json_file}"]),
    ],
)
def test_a_trial_has_the_settings_that_an_agent_would_give_it(macro, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARE", "2")
    words = [*PYTHON, "train", "--seed", 3, "--data.validation=0.${envvar:SHARE}", *macro, "--lora.rank=5"]
    expanded = create_sweep_command_args({"args": {name: {"value": value} for name, value in SERVED.items()}})
    (tmp_path / "args.json").write_text(expanded["args_json"][0])
    expanded["args_json_file"] = [str(tmp_path / "args.json")]
    argv = [part for word in map(str, create_sweep_command(words[4:])) for part in expanded.get(word[2:-1], [word])]
    agents = load_recipe(REWARD).parse([*argv, "--wandb.group=out"], REWARD)[1]
    ours = Sweep(Spec(program=REWARD, method="grid", parameters=NESTED, command=words), [], tmp_path / "out").first
    assert ours == agents
    assert (ours.seed, ours.data.validation, ours.train.learning_rate, ours.lora.rank) == (3, ("0.2",), 1e-5, 5)
    assert (ours.lora.targets, ours.loss.weights) == (("q_proj", "v_proj"), {"verbosity": -0.5})
    assert (ours.model.chat_template, ours.model.quantization) == (SERVED["model"]["chat_template"], "none")
    assert ours.train.gradient_checkpointing and ours.train.keep_best == ("boolean" in macro[0])


def test_a_whole_number_is_an_integer_however_it_is_written(tmp_path):
    spec = Spec(**yaml.safe_load("{method: grid, parameters: {train.max_steps: {value: 1e3}}}"))
    assert Sweep(spec, [], tmp_path).first.train.max_steps == 1000


@pytest.mark.parametrize(
    ("program", "start"),
    [
        (REWARD, ["${env}", "${interpreter}", "-m", CAUSAL]),
        ("recipes/causal_lm/__main__.py", ["${env}", "${interpreter}", "${program}"]),
        (REWARD, ["uv", "run", "python", "-m", "accelerate.commands.launch", "--module", CAUSAL]),
    ],
)
def test_the_recipe_is_the_one_that_the_command_starts(program, start):
    found = Spec(program=program, method="grid", parameters=NESTED, command=[*start, "${args}"]).agent_command()
    assert (found.recipe, found.flags({"seed": 1})) == (CAUSAL, ["--seed=1"])


@pytest.mark.parametrize(
    "spec",
    [
        {"command": ["accelerate", "launch", "--num_processes", 2, "-m", "${program}", "${args}"]},
        {"command": ["accelerate", "launch", "--config_file", "accelerate_configs/2gpu.yaml", "-m", REWARD, "${args}"]},
        {"command": ["torchrun", "--nproc-per-node=2", "-m", "${program}", "${args}"]},
        {"command": [*PYTHON, "--config", "accelerate_configs/2gpu.yaml", "${args}"]},
        {"command": [*PYTHON, "--gpu_ids", "0,1", "${args}"]},
        {"parameters": {"config": {"value": "accelerate_configs/2gpu.yaml"}}},
    ],
)
def test_a_trial_has_the_processes_that_an_agent_would_give_it(spec, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("launcher.launch.gpus.inventory", list)
    dry_run(tmp_path, **spec)
    assert "1 slot(s) of 2 CPU rank(s)" in capsys.readouterr().out
    dry_run(tmp_path, "--gpu_ids", "0,1,2,3", **spec)
    assert "2 slot(s) of 2 CPU rank(s)" in capsys.readouterr().out


def test_variables_reach_the_trials_and_tell_sweeps_apart(monkeypatch):
    words = ["${env}", "HF_HOME=${envvar:DISK}/hf", *PYTHON[1:], "${args}"]
    spec, identities = Spec(method="grid", parameters=NESTED, command=words), set()
    for disk in ("/a", "/b"):
        monkeypatch.setenv("DISK", disk)
        assert spec.agent_command().outer().environment["HF_HOME"] == f"{disk}/hf"
        identities.add(spec.identity([]))
    assert len(identities) == 2


def test_a_spec_keeps_the_identity_that_the_first_release_gave_it():
    parameters = {"train": {"parameters": {"learning_rate": {"min": 0.0, "max": 0.1}}}, "seed": {"values": [0, 1]}}
    spec = Spec(program=REWARD, method="bayes", run_cap=3, parameters=parameters, command=[*PYTHON, "${args}"])
    assert spec.identity(["--lora.rank", "2"]) == "0025b36a23d6838279bafb10be16028f"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"parameters": {"train.epochs": {"values": [1, 0]}}}, "epochs=0 would fail"),
        ({"command": PYTHON}, "none of the parameters"),
        ({"command": [*PYTHON, "${args_no_hyphens}"]}, "cannot take"),
        ({"command": [*PYTHON, "${args_json}"]}, "put --settings before"),
        ({"command": [*PYTHON, "--data.train=${envvar:NOT_SET_ANYWHERE}", "${args}"]}, "is not set"),
        ({"command": ["bash", "train.sh", "${args}"]}, "starts no recipe"),
        ({"metric": {"name": "best/validation/accuracy"}}, "goal: maximize"),
        ({"parameters": {"data": {"values": [{"split_seed": 0}, {"split_seed": 1}]}}}, "split_seed cannot be swept"),
        ({"parameters": {"train": {"parameters": {"epoch": {"value": 1}}}}}, "Did you mean --train.epochs"),
        ({"parameters": {"model": {"value": "gpt2"}}}, "Did you mean --model.name"),
        ({"parameters": {"seed": {"min": 0, "max": 10**9}}}, "may have 10,000 values"),
        ({"parameters": {"seed": {"values": [0, 1], "probabilities": [0, 0]}}}, "not all 0"),
        ({"method": "random"}, "--count"),
        ({"early_terminate": {"type": "hyperband"}}, "not supported"),
    ],
)
def test_a_spec_that_would_go_wrong_is_refused(spec, message, tmp_path):
    with pytest.raises(UserError, match=message):
        dry_run(tmp_path, **spec)


def test_flags_after_the_spec_win_over_nested_parameters_and_json(tmp_path, capsys):
    parameters = {"train": {"parameters": {"epochs": {"values": [1, 2]}, "warmup": {"values": [0, 0.5]}}}}
    words = [*PYTHON, "--settings", "${args_json}"]
    other = json.dumps({"seed": 1})
    dry_run(tmp_path, "--train.epochs", "3", "--settings", other, parameters=parameters, command=words)
    assert capsys.readouterr().out.splitlines()[1:] == ["warmup=0", "warmup=0.5"]
