"""How likely each label is to be wrong, by heads that were fitted without its prompt."""

from dataclasses import replace

import numpy as np
import torch

from launcher.errors import UserError
from recipes.common.rewards.metrics import Judgement
from recipes.common.rewards.readout import Readout
from recipes.reward.linear.selection import HeadChoice, LinearHead

SECOND_FOLDS = 20
LEAST_TRUST = 0.01


def suspicions_of(choice: HeadChoice, readout: Readout) -> np.ndarray:
    """From 0 to 1. For a pair or a thumb, it is the probability that the heads give to the opposite label.

    Wrong labels also mislead the heads, so a second round trusts each label only as far as the first one did.
    """
    first = choice.choose(readout)
    trusted = choice.examples.reweighted(np.maximum(1 - _suspicions(choice, first), LEAST_TRUST))
    return _suspicions(choice, replace(choice, examples=trusted, l2=first.l2, fold_count=SECOND_FOLDS).choose(readout))


def _suspicions(choice: HeadChoice, head: LinearHead) -> np.ndarray:
    if not head.held_out:
        raise UserError("All rows have the same prompt, so none can be judged by the others. Add rows.")
    judgement = Judgement(choice.examples, head.held_out[max(head.held_out)], choice.objective)
    pairs = judgement.targets.comparisons
    unavoidable = torch.special.entr(pairs.probability) + torch.special.entr(1 - pairs.probability)  # a tie's loss
    least_E = torch.zeros(len(choice.examples)).index_add(0, pairs.example, unavoidable)
    return -np.expm1(-np.maximum(judgement.losses - least_E.numpy(), 0).astype(float))
