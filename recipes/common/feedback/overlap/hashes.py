"""Hashes of texts and prompts. Those of content are the same with any tokenizer."""

import json
import re
import zlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from recipes.common.feedback.records import Steps, Text
from recipes.common.text.messages import Chat

DEPTHS, SIGNATURE = 3, 64
# Scripts without spaces count each character as a word.
WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]|[^\W\u0e00-\u0e7f\u3040-\u9fff]+")
PERMUTATIONS = np.array([xxh3_64_intdigest(bytes([number])) | 1 for number in range(SIGNATURE)], np.uint64)


class PromptHashes(NamedTuple):
    """All zeros for a text that has no turns."""

    openings: list[int]  # of the first question, the first two, and all of them
    signature: np.ndarray  # a MinHash: two prompts agree in the share of places that they have of words in common


def _loose_hash(parts: Iterable[str]) -> int:
    return xxh3_64_intdigest("\0".join(" ".join(part.casefold().split()) for part in parts).encode(errors="replace"))


def token_hash(ids: np.ndarray, reads: np.ndarray) -> int:
    return xxh3_64_intdigest(ids.astype(np.int32).tobytes(), xxh3_64_intdigest(reads.astype(np.int32).tobytes()))


def content_hash(text: Text) -> int:
    if isinstance(text, np.ndarray):
        return xxh3_64_intdigest(text.astype(np.int32).tobytes())
    if isinstance(text, Steps):
        return xxh3_64_intdigest(json.dumps([content_hash(text.prompt), text.steps]).encode())
    content = text if isinstance(text, str) else [text.messages, text.tools]
    return xxh3_64_intdigest(json.dumps(content, sort_keys=True, default=str).encode())


def prompt_hashes(text: Text) -> PromptHashes:
    chat = text.prompt if isinstance(text, Steps) else text
    if not isinstance(chat, Chat):
        return PromptHashes([0] * DEPTHS, np.zeros(SIGNATURE, np.uint16))
    first, *later = [turn for turn in chat.messages if turn["role"] != "system"] or chat.messages[:1]
    questions = [first["content"], *(turn["content"] for turn in later if turn["role"] == "user")]
    openings = [_loose_hash(questions[:depth]) for depth in (1, 2, None)]
    found = WORD.findall(" ".join(questions).casefold()) or questions
    words = np.array([zlib.crc32(word.encode(errors="replace")) for word in found], np.uint64)
    shingles = np.concatenate([words, words[:-1] << np.uint64(32) | words[1:]])
    return PromptHashes(openings, ((shingles[:, None] * PERMUTATIONS).min(0) >> np.uint64(32)).astype(np.uint16))
