"""Answers against the stock model, run whole for every token."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from recipes.common.generation.decoding import decode, shares_keys
from recipes.common.generation.sampling import Sampler
from recipes.common.generation.settings import GenerateSettings
from recipes.common.model.backbone import Backbone
from recipes.common.model.base_model import PACKED_TYPES, find_base_model
from recipes.common.model.loading import BackboneSpec

RNG = np.random.default_rng(0)
PROMPTS = [RNG.integers(3, 500, length).astype(np.int32) for length in (19, 4, 11, 2)]
PROMPTS[2][:6] = PROMPTS[0][:6]
ENDS = list(range(1, 500, 5))  # so that answers and whole families end at different steps


def sampler(prompts, streams, limit=12, ends=ENDS, **settings):
    return Sampler(GenerateSettings(run="run", **{"temperature": 1} | settings), prompts, streams, limit, ends)


def backbone_of(folder, tmp_path):
    spec = BackboneSpec(find_base_model(str(folder), None, tmp_path), "fp32", language_model=True)
    return Backbone(spec, torch.device("cpu"))


@pytest.mark.parametrize("kind", [*sorted(PACKED_TYPES), "gemma2", "lfm2", "qwen3_5_text", "mamba"])
def test_each_answer_is_what_the_stock_model_gives_alone(kind, tiny, tmp_path):
    backbone, stock = backbone_of(tiny(kind), tmp_path), AutoModelForCausalLM.from_pretrained(tiny(kind))
    assert shares_keys(backbone) == (kind in PACKED_TYPES)
    streams, sizes = [(prompt, answer) for prompt in range(4) for answer in range(2)], []
    backbone.model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: sizes.append(inputs[0].numel()))
    together = sampler([PROMPTS[prompt] for prompt, _ in streams], streams)
    decode(backbone, PROMPTS, 2, together)
    assert kind == "mamba" or (sizes[0] <= 4 * 19 and max(sizes[1:]) <= 8)  # each prompt is read once
    assert len({len(answer) for answer in together.answers()}) > 2
    for stream, answer in zip(streams, together.answers(), strict=True):
        prompt, alone = PROMPTS[stream[0]], sampler([PROMPTS[stream[0]]], [stream])
        with torch.no_grad():
            logits = stock(torch.tensor([[*prompt, *answer]])).logits[0, len(prompt) - 1 : -1]
        for row in logits:
            alone.advance(row[None])
        assert alone.answers()[0].tolist() == answer.tolist() and not len(alone.live)


def test_the_repetition_penalty_is_that_of_transformers(llama, tmp_path):
    ours = sampler(PROMPTS[:1], [(0, 0)], 40, [1], temperature=0, repetition_penalty=1.5)
    decode(backbone_of(llama, tmp_path), PROMPTS[:1], 1, ours)
    stock = AutoModelForCausalLM.from_pretrained(llama)
    theirs = stock.generate(torch.tensor(PROMPTS[0])[None].long(), max_new_tokens=40, repetition_penalty=1.5)
    assert ours.answers()[0].tolist() == theirs[0, 19:].tolist()


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [1, 5, 3, 1]),
        ({"temperature": 0.5}, [1, 25, 9, 1]),
        ({"top_k": 2}, [0, 5, 3, 0]),
        ({"top_p": 0.7}, [0, 5, 3, 0]),
    ],
)
def test_tokens_are_drawn_in_their_proportions(settings, weights):
    drawing = sampler([], [(0, answer) for answer in range(3000)], 1, **settings)
    drawing.advance(torch.tensor([1.0, 5, 3, 1]).log().expand(3000, -1))
    shares = np.bincount(drawing.tokens_AT[:, 0], minlength=4) / 3000
    np.testing.assert_allclose(shares, np.array(weights) / sum(weights), atol=0.03)
    assert (shares > 0).tolist() == [weight > 0 for weight in weights]
