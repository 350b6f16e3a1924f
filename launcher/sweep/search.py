"""Which values the next trial gets. Trial n's values depend only on the spec and, for bayes, on earlier results."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from launcher.errors import UserError, optional_import
from launcher.sweep.distributions import EDGE, MOST_TRIALS
from launcher.sweep.spec import Spec
from launcher.sweep.state import Trial


def trial_count(spec: Spec) -> int:
    grid = math.prod(len(p.grid() or ()) for p in spec.parameters.values()) if spec.method == "grid" else math.inf
    count = int(min(grid, spec.run_cap or math.inf))
    if count > MOST_TRIALS:
        raise UserError(f"The sweep has {count:,} trials, and the limit is {MOST_TRIALS:,}. Set `run_cap`.")
    return count


def known_in_advance(spec: Spec) -> Iterator[dict[str, Any]]:
    """Every trial's values for a grid or a random search; for bayes, the extremes that it could reach."""
    names, parameters = list(spec.parameters), spec.parameters.values()
    if spec.method == "grid":
        points = itertools.product(*(parameter.grid() or () for parameter in parameters))
    elif spec.method == "random":
        draws = (random.Random(number) for number in itertools.count())
        points = (tuple(p.at(draw.uniform(EDGE, 1 - EDGE)) for p in parameters) for draw in draws)  # type: ignore[assignment]
    else:
        corners = itertools.product(*(p.choices or (p.at(EDGE), p.at(1 - EDGE)) for p in parameters))
        return (dict(zip(names, point, strict=True)) for point in itertools.islice(corners, MOST_TRIALS))
    return (dict(zip(names, point, strict=True)) for point in itertools.islice(points, trial_count(spec)))


def suggest(spec: Spec, earlier: Sequence[Trial]) -> Trial:
    """The next trial of a Bayesian search. The study is rebuilt each time, so the sweep's own file is all its state."""
    optuna = optional_import("optuna", "optuna")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space, draw = {}, random.Random(len(earlier))
    prior: dict[str, int] = {}  # the first trials are random, and follow the probabilities
    for name, parameter in spec.parameters.items():
        if parameter.choices:
            shares = parameter.probabilities or [1.0] * len(parameter.choices)
            space[name] = optuna.distributions.CategoricalDistribution([n for n, share in enumerate(shares) if share])
            prior |= {name: parameter.index_at(draw.random())} if parameter.probabilities else {}
        else:
            space[name] = optuna.distributions.FloatDistribution(EDGE, 1 - EDGE)
    at_random = min(10, max(3, trial_count(spec) // 3))
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=len(earlier), n_startup_trials=at_random))
    costs = {trial.number: spec.metric.cost(trial.result) for trial in earlier if trial.result is not None}
    if costs:  # as in wandb, a failure counts as the worst result so far
        costs |= dict.fromkeys((trial.number for trial in earlier if trial.status == "failed"), max(costs.values()))
    for trial in earlier:
        with suppress(KeyError, ValueError):  # no result yet, or a value whose probability is 0
            study.add_trial(
                optuna.trial.create_trial(params=trial.units, distributions=space, value=costs[trial.number])
            )
    if len(costs) < at_random:
        study.enqueue_trial(prior)
    units = study.ask(space).params
    values = {name: p.choices[units[name]] if p.choices else p.at(units[name]) for name, p in spec.parameters.items()}
    return Trial(len(earlier), values, units)
