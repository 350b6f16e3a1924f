"""A pass never makes the host wait for the device.

Tensors on the meta device take the GPU's branches and hold no values, so any attempt to read one raises.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from tiny_models import build_tokenizer

from recipes.causal_lm.data.load import SAMPLE, find_text, read_corpus, whole_blocks
from recipes.causal_lm.settings import DocumentSettings
from recipes.causal_lm.task import CausalTask
from recipes.common.data.sources import find_sources
from recipes.common.feedback.encoding import RowEncoder
from recipes.common.feedback.prepare import prepare
from recipes.common.feedback.settings import FeedbackSettings
from recipes.common.model.backbone import Backbone
from recipes.common.model.base_model import find_base_model
from recipes.common.model.loading import BackboneSpec, load_model
from recipes.common.packing import attention
from recipes.common.rewards.losses import Objective
from recipes.common.text.encoder import Encoder
from recipes.reward.task import BackboneTask, Head

META = torch.device("meta")
ENCODER = Encoder(build_tokenizer())


def reward_task(backbone, pairs, folder):
    examples = prepare(find_sources([str(pairs)]), FeedbackSettings(), RowEncoder(ENCODER, 256, 500), folder)
    ones = torch.ones(1, backbone.spec.base.width, device=META)
    objective = Objective(ones[0, :1], ones[0, :1])
    return BackboneTask(SimpleNamespace(train=examples), Head(ones, ones), objective, backbone, None)


def causal_task(backbone, _, folder):
    corpus = read_corpus(find_text([str(SAMPLE)], "train"), "train", DocumentSettings(), ENCODER, folder)
    return CausalTask(backbone, whole_blocks(corpus, 50, 0), None, ENCODER, None)


@pytest.mark.parametrize("kernel", [attention.branch_kernel, attention.flash_kernel])
@pytest.mark.parametrize("build", [reward_task, causal_task])
def test_a_pass_reads_no_value_from_the_device(build, kernel, llama, pairs, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # it knows no meta device
    base = find_base_model(str(llama), None, tmp_path)
    spec = BackboneSpec(base, "bf16", "lora", language_model=build is causal_task)
    backbone = Backbone(spec, META, load_model(spec, torch.device("cpu")).to(META))
    backbone.kernel = kernel
    task = build(backbone, pairs, tmp_path)
    task.loss(task.collate(torch.arange(5).numpy()))["loss"][0].backward()
    assert all(weight.grad.dtype == torch.float32 for weight in task.model.parameters() if weight.requires_grad)
