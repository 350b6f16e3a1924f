"""Related prompts stay on one side of a hold-out, and count as one in an interval."""

import random

import numpy as np
import pytest

from launcher.statistics import paired_test, share_interval
from recipes.common.feedback.split import hold_out, prompt_groups

ANSWERS = {"chosen": "a", "rejected": "b"}


def words(rng, count):
    return " ".join(f"w{rng.randrange(5000)}" for _ in range(count))


def test_near_copies_of_a_prompt_stay_together(prepared):
    rng = random.Random(0)
    prompts = [words(rng, 12) for _ in range(40)]
    forms = ("{}?", "Please, {}", "{} Thanks!")
    examples = prepared([{"prompt": form.format(prompt)} | ANSWERS for form in forms for prompt in prompts])
    assert len(set(prompt_groups(examples))) == 40
    train, held = hold_out(examples, 24, seed=0)
    assert len(held) == 24 and not set(train.members % 40) & set(held.members % 40)


@pytest.mark.parametrize("shared", ["greeting", "template"])
def test_what_all_prompts_share_does_not_prevent_a_hold_out(shared, prepared):
    rng = random.Random(0)
    template, questions = words(rng, 40), [words(rng, 6) for _ in range(50)]
    greeting = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    prompts = [
        [*greeting, {"role": "user", "content": text}] if shared == "greeting" else f"{template} {text}"
        for text in questions
    ]
    train, held = hold_out(prepared([{"prompt": prompt} | ANSWERS for prompt in prompts * 2]), 10, seed=0)
    assert 10 <= len(held) <= 20 and not set(train.members % 50) & set(held.members % 50)


@pytest.mark.parametrize(("prompts", "most_rows", "truth"), [(40, 10, 0.7), (100, 6, 0.9), (200, 1, 0.65)])
def test_intervals_cover_the_truth_95_times_in_100(prompts, most_rows, truth):
    rng, shares, differences = np.random.default_rng(0), [], []
    for _ in range(1500):
        clusters = np.repeat(np.arange(prompts), rng.integers(1, most_rows + 1, prompts))
        first, second = (
            (rng.random(len(clusters)) < rng.beta(2 * mean, 2 - 2 * mean, prompts)[clusters]).astype(float)
            for mean in (truth - 0.05, truth)
        )
        (low, high), test = share_interval(second, clusters), paired_test(first, second, clusters)
        shares.append(low <= truth <= high)
        differences.append(test.low <= 0.05 <= test.high)
    assert 0.93 <= np.mean(shares) <= 0.97 and 0.93 <= np.mean(differences) <= 0.97


def test_an_interval_excludes_zero_only_if_the_test_does():
    for fixed in range(1, 9):
        test = paired_test(np.zeros(20), np.arange(20) < fixed, np.arange(20))
        assert (test.low > 0) == (test.p_value < 0.05) == (fixed > 5)


def test_two_models_that_agree_on_a_few_rows_may_still_differ():
    test = paired_test(np.ones(50), np.ones(50), np.arange(50))
    assert (test.low, test.high) == pytest.approx((-3 / 50, 3 / 50), abs=0.005)
