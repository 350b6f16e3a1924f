import numpy as np

from recipes.common.rewards.readout import answer_lengths, answer_start


def test_the_answer_starts_after_the_last_header_that_something_follows():
    rng = np.random.default_rng(0)
    for _ in range(500):
        ids, header = rng.integers(3, size=rng.integers(1, 12)), tuple(rng.integers(3, size=rng.integers(4)).tolist())
        found = [n for n in range(len(header), len(ids)) if header and tuple(ids[n - len(header) : n]) == header]
        assert answer_start(ids, header) == (found[-1] if found else min(1, len(ids) - 1))


def test_each_step_is_as_long_as_the_distance_to_the_one_before():
    ids = np.array([5, 1, 2, 7, 7, 7, 8, 8])
    assert answer_lengths(ids, np.array([5, 7]), (1, 2)).tolist() == [3, 2]
    assert answer_lengths(ids, np.array([7]), (1, 2)).tolist() == [5]
