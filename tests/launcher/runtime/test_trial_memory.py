"""A trial that reuses what the one before worked out gives what a run of its own gives."""

from helpers import REWARD, assert_same_weights, train

from launcher.runtime import trial_memory
from recipes.reward.linear.selection import HeadChoice

# Each adds to those before it. True where the head must be chosen again.
CHANGES = [
    (["--train.epochs", 2], True),
    (["--seed", 1], False),
    (["--train.learning_rate", 0.01], False),
    (["--train.l2", 0.5], True),
    (["--data.split_seed", 3], True),
    (["--loss.centering", 0.3], True),
    (["--model.layer", 2], True),
    (["--model.chat_template", "plain"], True),
    (["--precision", "bf16"], True),
]


def test_only_what_a_change_leaves_alone_is_reused(llama, pairs, tmp_path, monkeypatch):
    calls, choose = [], HeadChoice.choose
    monkeypatch.setattr(HeadChoice, "choose", lambda *given, **options: calls.append(1) or choose(*given, **options))
    monkeypatch.setattr(trial_memory, "_latest", {})
    flags = ["--model.name", llama, "--data.train", pairs]
    for number, (change, chooses) in enumerate(CHANGES):
        flags += change
        for in_sweep in (False, True):
            monkeypatch.setattr(trial_memory, "in_sweep", in_sweep)
            calls.clear()
            train(REWARD, tmp_path / f"{number}-{in_sweep}", *flags)
            assert bool(calls) == (chooses or not in_sweep), change
        assert_same_weights(tmp_path / f"{number}-False", tmp_path / f"{number}-True", 0)
