import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import build_tokenizer

from recipes.common.text.encoder import Encoder

PIECES = st.lists(st.sampled_from(["<s>", "</s>", "<|turn|>", "<", " ", "  ", "\n", "water", "é"]), max_size=12).map(
    "".join
)


@functools.cache
def encoder_of(metaspace):
    return Encoder(build_tokenizer(metaspace=metaspace))


@pytest.mark.parametrize("metaspace", [False, True])
@given(PIECES, st.lists(PIECES, min_size=1, max_size=3))
def test_texts_that_share_turns_get_the_tokenizers_own_ids(metaspace, opening, endings):
    encoder, texts = encoder_of(metaspace), [opening + end for end in endings]
    plain = encoder.tokenizer(texts, add_special_tokens=False)["input_ids"]
    assert [ids.tolist() for ids in encoder.tokenize(texts)] == plain
