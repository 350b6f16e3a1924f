"""Every attention kernel against attention written out over the whole row."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from launcher.errors import UserError
from recipes.common.packing import attention, cpu_attention
from recipes.common.packing.tree_layout import TreeLayout
from recipes.common.packing.trees import pack

CPU, META = torch.device("cpu"), torch.device("meta")
BRANCHES = st.lists(st.tuples(st.integers(0, 300), st.integers(1, 200)), min_size=1, max_size=6)
WINDOWS = st.none() | st.integers(1, 400)


def tree_of(branches):
    rng, opening = np.random.default_rng(0), np.arange(2000)
    return pack([np.r_[opening[:shared], rng.integers(0, 9, own)] for shared, own in branches])


def states(tree, **options):
    return [torch.randn(len(tree.tokens), heads, 8, requires_grad=True, **options) for heads in (4, 2, 2)]


def written_out(query, key, value, tree, scale, window):
    sees = np.zeros((len(query), len(query)), bool)
    for path in tree.paths:
        for position, token in enumerate(path):
            sees[token, path[: position + 1][-(window or len(path)) :]] = True
    key, value = key.repeat_interleave(2, 1), value.repeat_interleave(2, 1)
    scores = torch.einsum("qhd,khd->hqk", query, key).mul(scale).masked_fill(~torch.from_numpy(sees), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)


def assert_right(kernel, branches, window=None, dtype=torch.float32, tolerance=1e-5):
    tree = tree_of(branches)
    inputs = states(tree)
    ours = kernel(*(part.to(dtype) for part in inputs), TreeLayout(tree, CPU), 0.3, window).float()
    plain, direction = written_out(*inputs, tree, 0.3, window), torch.randn_like(ours)
    ours, plain = (torch.cat([out, *torch.autograd.grad(out, inputs, direction)], 1) for out in (ours, plain))
    assert (ours - plain).norm() <= tolerance * plain.norm()


@pytest.mark.parametrize("kernel", [cpu_attention.cpu_kernel, attention.branch_kernel])
@given(BRANCHES, WINDOWS)
def test_outputs_and_gradients(kernel, branches, window):
    assert_right(kernel, branches, window)


@given(BRANCHES, st.booleans())
def test_stacks_on_cards_with_and_without_grouped_heads(branches, grouped):
    with patch.object(attention, "_takes_grouped_heads", lambda *_: grouped):
        assert_right(attention.stacked_kernel, branches)


@pytest.mark.parametrize("window", [None, 700])
def test_long_paths_on_the_cpu(window):
    assert_right(cpu_attention.cpu_kernel, [(1500, 100), (1500, 300), (20, 5)], window)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("has_instructions", [False, True])
def test_half_precision_on_the_cpu(dtype, has_instructions, monkeypatch):
    monkeypatch.setattr(cpu_attention, "product_dtype", lambda dtype, _: dtype if has_instructions else torch.float32)
    assert_right(cpu_attention.cpu_kernel, [(100, 70), (100, 30), (0, 9)], dtype=dtype, tolerance=0.02)


def test_the_varlen_call_suits_this_torch():
    """The kernel needs a GPU. On the meta device, torch still checks the arguments and works out the shapes."""
    tree = tree_of([(100, 70), (100, 30)])
    inputs = states(tree, device=META, dtype=torch.bfloat16)
    output = attention.varlen_kernel(*inputs, TreeLayout(tree, META), 0.3, 16)
    gradients = torch.autograd.grad(output.sum(), inputs)
    assert [part.shape for part in (output, *gradients)] == [part.shape for part in (inputs[0], *inputs)]


def test_many_answers_to_one_long_prompt_are_not_stacked():
    def layout(answers):
        return TreeLayout(pack([np.r_[np.arange(900), np.full(10, n)] for n in range(answers)]), CPU)

    assert layout(3).suits_stacks(None) and not layout(3).suits_stacks(512) and not layout(64).suits_stacks(None)


def test_the_first_batch_check_passes_a_right_kernel_and_stops_a_wrong_one():
    assert_right(attention.checked(attention.branch_kernel), [(20, 30), (20, 5)], 8)
    ignores_the_window = attention.checked(lambda *arguments: attention.branch_kernel(*arguments[:-1], None))
    with pytest.raises(UserError, match="disagrees with plain attention"):
        assert_right(ignores_the_window, [(20, 30), (20, 5)], 8)
