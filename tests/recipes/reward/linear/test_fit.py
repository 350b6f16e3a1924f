"""The fit reaches the optimum, however its features are stored, divided or weighted."""

import numpy as np
import pytest
import torch
from helpers import REWARD, assert_same_weights, train
from sklearn.linear_model import LogisticRegression

from recipes.common.rewards import features
from recipes.common.rewards.losses import Objective, Targets
from recipes.reward.linear import chunks
from recipes.reward.linear.fit import LinearFit
from recipes.reward.linear.picking import pick

OBJECTIVE = Objective(torch.ones(1), torch.ones(1))


class OneRank:
    rank, size, device = 0, 1, torch.device("cpu")

    def from_main(self, compute):
        return compute()

    def sum_(self, tensor):
        return tensor


class InMemory:
    def __init__(self, values):
        self.values, self.largest_read = values, 0

    def __getitem__(self, reads):
        self.largest_read = max(self.largest_read, len(reads))
        return self.values[reads]

    def places(self, reads):
        return reads % 7


def problem(values, examples, towards=None):
    return LinearFit(chunks.Chunks(InMemory(values), examples, OneRank()), OBJECTIVE, towards)


def pair_rows(count):
    return [{"prompt": f"{n}", "chosen": "a", "rejected": "b"} for n in range(count)]


@pytest.fixture
def values():
    found = torch.randn(400, 12) @ torch.randn(12, 12)
    found[::2, 0] += 1
    return (found - found.mean(0)) * torch.logspace(-1, 1, 12)


@pytest.mark.parametrize("streamed", [False, True])
def test_the_fit_converges_to_scikit_learns_solution(streamed, values, prepared, monkeypatch):
    if streamed:
        monkeypatch.setattr(features, "CHUNK_VALUES", 12 * 50)
        monkeypatch.setattr(chunks, "DEVICE_BYTES", 12 * 50 * 4)
        monkeypatch.setattr(chunks, "HOST_BYTES", 12 * 50 * 4)
    fit = problem(values, prepared(pair_rows(200)))
    differences = ((values[::2] - values[1::2]) * fit.scale_H).numpy()
    reference = LogisticRegression(alpha=0.01 * 400, fit_intercept=False, tol=1e-9, max_iter=999)
    reference.fit(np.concatenate([differences, -differences]), [1] * 200 + [0] * 200)
    np.testing.assert_allclose(fit.head(0.01) / fit.scale_H, reference.coef_, atol=1e-3)
    assert (fit.chunks.features.largest_read, len(fit.chunks.kept)) == ((50, 2) if streamed else (400, 1))


@pytest.mark.parametrize("thumbs", [False, True])
def test_few_rows_of_wide_bf16_features_with_a_large_mean_converge(thumbs, prepared):
    rows = [{"prompt": f"{n}", "completion": "a", "label": n % 2 == 0} for n in range(48)] if thumbs else pair_rows(24)
    examples = prepared(rows)
    values = (torch.randn(48, 576) + 100 * torch.randn(576)).bfloat16()
    fit = problem(values, examples)
    for l2, most in ((30, 0.7), (1e-4, 0.005)):
        assert OBJECTIVE.losses(values.float() @ fit.head(l2).T, Targets.of(examples)).mean() < most


def test_a_weight_counts_as_that_many_copies(values, prepared):
    rows = [row | {"weight": n % 3} for n, row in enumerate(pair_rows(200))]
    copies = prepared(pair_rows(200))[np.repeat(np.arange(200), np.arange(200) % 3)]
    torch.testing.assert_close(
        problem(values, prepared(rows)).head(0.01), problem(values, copies).head(0.01), atol=1e-4, rtol=1e-3
    )


def test_a_few_labels_adapt_a_good_head_without_wrecking_it(prepared):
    truth, values = torch.randn(1, 100), torch.randn(4000, 100)
    gaps = (values[::2] - values[1::2]) @ truth[0]
    values = torch.where((gaps > 0)[:, None, None], values.view(-1, 2, 100), values.view(-1, 2, 100).flip(1))

    def accuracy(towards):
        fit = problem(values.flatten(0, 1), prepared(pair_rows(60)), towards)
        head = fit.head(min(fit.path(np.arange(60) % 5), key=lambda point: point.loss).l2)
        return ((values[60:, 0] - values[60:, 1]) @ head[0] > 0).float().mean()

    assert accuracy(None) < 0.8 < 0.9 < accuracy((truth + 0.2 * torch.randn(100)) / 4)


def test_doubts_give_the_posteriors_spread(values, prepared):
    fit = problem(values, prepared(pair_rows(200)))
    fit.head(0.1)
    differences = ((values[::2] - values[1::2]) * fit.scale_H).float()
    covariance = torch.linalg.inv(differences.T @ differences / 4 + 0.1 * 200 * torch.eye(12))
    found = ((values[::2] - values[1::2]) @ fit.doubts(0.1, 4000).T).norm(dim=1)
    torch.testing.assert_close(found, ((differences @ covariance) * differences).sum(1).sqrt(), rtol=0.06, atol=0)


def test_picks_are_open_questions_and_no_near_copies():
    doubts = torch.cat([3 * torch.ones(20, 1) * torch.randn(64) + 0.1 * torch.randn(20, 64), torch.randn(40, 64)])
    gaps, prompts = torch.cat([torch.zeros(40), torch.full([20], 6.0)]), np.arange(60)
    prompts[20:30] = 20
    picks = pick(gaps, doubts, prompts, 12)
    assert picks[0] < 20 and np.histogram(picks, [0, 20, 30, 40, 60])[0].tolist() == [1, 1, 10, 0]
    assert sorted(pick(gaps, doubts, prompts, 100)) == list(range(60))


def test_two_ranks_fit_what_one_does(llama, pairs, tmp_path, two_ranks):
    flags = ["--model.name", llama, "--data.train", pairs, "--model.pooling", "last_and_mean", "--train.l2", 0.1]
    train(REWARD, tmp_path / "two", *flags, "--cache_dir", tmp_path / "cache", ranks=two_ranks)
    train(REWARD, tmp_path / "one", *flags)
    assert_same_weights(tmp_path / "one", tmp_path / "two", 1e-3)
