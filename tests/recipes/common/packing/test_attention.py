"""Every attention kernel against attention written out over the whole row."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from helpers import flash_on_the_cpu
from hypothesis import given
from hypothesis import strategies as st

from launcher import private_apis
from launcher.errors import UserError
from recipes.common.packing import attention, cpu_attention
from recipes.common.packing.kernel_choice import check, gpu_kernel, written_out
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


def assert_right(kernel, branches, window=None, dtype=torch.float32, tolerance=1e-5, device=CPU):
    tree = tree_of(branches)
    inputs = states(tree, device=device)
    ours = kernel(*(part.to(dtype) for part in inputs), TreeLayout(tree, device), 0.3, window).float()
    plain, direction = written_out(*inputs, tree, 0.3, window), torch.randn_like(ours)
    ours, plain = (torch.cat([out, *torch.autograd.grad(out, inputs, direction)], 1) for out in (ours, plain))
    assert (ours - plain).norm() <= tolerance * plain.norm()


@pytest.mark.parametrize("kernel", [cpu_attention.cpu_kernel, attention.branch_kernel])
@given(BRANCHES, WINDOWS)
def test_outputs_and_gradients(kernel, branches, window):
    assert_right(kernel, branches, window)


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, 40)), min_size=2, max_size=12), WINDOWS)
def test_short_branches_share_a_run_on_the_cpu(branches, window):
    assert_right(cpu_attention.cpu_kernel, branches, window)


def test_large_scores_stay_precise_in_bf16(monkeypatch):
    """Qwen's keys have large biases, which add hundreds to every score."""
    monkeypatch.setattr(cpu_attention, "product_dtype", lambda dtype, _: dtype)
    tree = tree_of([(100, 170), (100, 30)])
    query, key, value = (torch.randn(len(tree.tokens), heads, 64).bfloat16() for heads in (4, 2, 2))
    query[..., 0] = key[..., 0] = 50
    ours = cpu_attention.cpu_kernel(query, key, value, TreeLayout(tree, CPU), 0.11, None)
    plain = written_out(query.float(), key.float(), value.float(), tree, 0.11, None)
    assert (ours - plain).norm() < 0.01 * plain.norm()


@pytest.mark.parametrize("window", [None, 700])
def test_long_paths_on_the_cpu(window):
    assert_right(cpu_attention.cpu_kernel, [(1500, 100), (1500, 300), (20, 5)], window)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("has_instructions", [False, True])
def test_half_precision_on_the_cpu(dtype, has_instructions, monkeypatch):
    monkeypatch.setattr(cpu_attention, "product_dtype", lambda dtype, _: dtype if has_instructions else torch.float32)
    assert_right(cpu_attention.cpu_kernel, [(100, 70), (100, 30), (0, 9)], dtype=dtype, tolerance=0.02)


@given(BRANCHES, WINDOWS)
def test_the_gpus_one_call_has_the_right_layout_and_offsets(branches, window):
    def efficient(query, key, value, offsets, longest, scale, window_size):
        assert key.shape[1] == query.shape[1]
        span = (window_size - 1 if window_size else -1, 0)
        return flash_on_the_cpu(query, key, value, *offsets, *longest, scale=scale, window_size=span, enable_gqa=True)

    with (
        patch.object(attention, "varlen_attn", flash_on_the_cpu),
        patch.object(private_apis, "efficient_attention", efficient),
    ):
        assert_right(attention.flash_kernel, branches, window)
        assert_right(attention.efficient_kernel, branches, window)


@pytest.mark.parametrize("kernel", [attention.flash_kernel, attention.efficient_kernel])
def test_the_calls_suit_this_torch(kernel):
    """The kernels need a GPU. On the meta device, torch still checks the arguments and works out the shapes."""
    tree = tree_of([(100, 70), (100, 30)])
    inputs = states(tree, device=META, dtype=torch.bfloat16)
    output = kernel(*inputs, TreeLayout(tree, META), 0.3, 16)
    gradients = torch.autograd.grad(output.sum(), inputs)
    assert [part.shape for part in (output, *gradients)] == [part.shape for part in (inputs[0], *inputs)]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@given(BRANCHES, WINDOWS)
def test_the_real_kernels(dtype, branches, window):
    device = torch.device("cuda")
    if dtype == torch.bfloat16 and torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("needs Ampere")
    assert_right(gpu_kernel("varlen", device, dtype, (4, 2, 8)), branches, window, dtype, 0.03, device)


def test_the_first_check_passes_a_right_kernel_and_stops_wrong_ones():
    check(attention.branch_kernel, CPU, torch.float32, (4, 2, 8))
    wrong = [
        lambda *arguments: attention.branch_kernel(*arguments[:-1], None),
        lambda *arguments: attention.branch_kernel(*arguments) * torch.nan,
        lambda query, key, *others: attention.branch_kernel(query, key.detach() + 0 * key, *others),
    ]
    for kernel in wrong:
        with pytest.raises(UserError, match="disagrees with plain attention"):
            check(kernel, CPU, torch.float32, (4, 2, 8))
