"""Whether more labels would help, from heads that were fitted to a part of them."""

import numpy as np
from torch import Tensor

from launcher.statistics import paired_test
from recipes.common.feedback.examples import Examples
from recipes.common.rewards.losses import Objective
from recipes.common.rewards.metrics import Judgement

LEAST_GAIN = 0.002  # in loss


def learning_curve(
    held_out: dict[int, Tensor], examples: Examples, objective: Objective
) -> tuple[list[dict[str, float]], str | None]:
    """The curve's points, and what they say. `held_out` has cross-validated outputs, by the rows that were fitted."""
    if len(sizes := sorted(filter(None, held_out))) < 2:
        return [], None
    # Rows that an earlier run trained on were never held out, and have no outputs.
    read_examples = np.repeat(np.arange(len(examples)), examples.read_counts)
    scored = np.bincount(read_examples, held_out[sizes[-1]].any(1).numpy()) > 0
    if not scored.any():
        return [], None
    points, losses = [], []
    for rows in sizes:
        judgement = Judgement(examples, held_out[rows], objective).among(scored)
        figures = {"rows": rows, "loss": float(judgement.losses.mean()), "accuracy": judgement.accuracy()}
        points.append({name: value for name, value in figures.items() if value is not None})
        losses.append(judgement.losses)
    before, now = points[-2:]
    change = (
        f"from {before['rows']:,} to {now['rows']:,} rows, loss went from {before['loss']:.3f} to {now['loss']:.3f}"
    )
    if "accuracy" in now:
        change += f", and accuracy from {before['accuracy']:.1%} to {now['accuracy']:.1%}"
    test = paired_test(losses[-2], losses[-1], judgement.clusters)
    helps = test.high < 0 and test.difference < -LEAST_GAIN
    return points, f"{'More labels should help' if helps else 'More labels show no clear gain'}: {change}."
