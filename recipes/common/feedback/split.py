"""Dividing examples so that no prompt is on both sides."""

import numpy as np
import xxhash

from recipes.common.feedback.examples import Examples
from recipes.common.feedback.overlap.groups import LARGEST_GROUP_SHARE, group_prompts
from recipes.common.packing.trees import common_length


def prompt_groups(examples: Examples, *, exact: bool = False) -> np.ndarray:
    """A hash per example, which related prompts share. With `exact`, those are the ones with the same opening turn.

    An example without turns goes by its leading tokens.
    """
    openings = examples.table("openings")
    groups = openings[:, 0].copy() if exact else group_prompts(openings, examples.table("signature"))
    turnless = np.flatnonzero(groups == 0)
    if len(turnless):
        texts = examples[turnless].first_texts()
        boilerplate = min(common_length(texts[0], text) for text in texts)
        # Few tokens keep even short prompts together; more are taken only if those few lump too much.
        for depth in (4, 8, 16, 32, 64):
            groups[turnless] = [xxhash.xxh3_64_intdigest(text[: boilerplate + depth].tobytes()) for text in texts]
            if np.unique(groups[turnless], return_counts=True)[1].max() <= max(LARGEST_GROUP_SHARE * len(texts), 8):
                break
    return groups


def _shuffled_groups(examples: Examples, seed: int, exact: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Each example's group, numbered in a seeded order, and the groups' sizes."""
    keys = [xxhash.xxh3_64_intdigest(group.tobytes(), seed) for group in prompt_groups(examples, exact=exact)]
    _, numbers, sizes = np.unique(np.array(keys, np.uint64), return_inverse=True, return_counts=True)
    return numbers, sizes


def hold_out(examples: Examples, rows: int, seed: int, *, exact: bool = False) -> tuple[Examples, Examples]:
    """(training, held out). Whole groups are held out, as near to `rows` as they come, and never all."""
    numbers, sizes = _shuffled_groups(examples, seed, exact)
    held, total = np.zeros(len(sizes), bool), 0
    for group, size in enumerate(sizes.tolist()):
        if total < rows and total + size <= min(2 * rows, len(examples) - 1):
            held[group], total = True, total + size
    return examples[~held[numbers]], examples[held[numbers]]


def folds(examples: Examples, count: int, seed: int) -> np.ndarray:
    return _shuffled_groups(examples, seed + 1)[0] % count


def shuffled_places(examples: Examples, seed: int) -> np.ndarray:
    """From 0 to 1, and the same within a group: the examples below a share are a sample of that size."""
    numbers, sizes = _shuffled_groups(examples, seed)
    return numbers / len(sizes)
