import itertools

import pytest
from helpers import write_rows
from tiny_models import build_tokenizer

from recipes.common.data.sources import find_sources
from recipes.common.feedback.encoding import RowEncoder
from recipes.common.feedback.prepare import prepare
from recipes.common.feedback.settings import FeedbackSettings
from recipes.common.text.encoder import Encoder


@pytest.fixture
def prepared(tmp_path):
    """prepared(rows, ...) gives the examples of one file for each list of rows."""
    encoder, numbers = RowEncoder(Encoder(build_tokenizer()), 400, 500), itertools.count()

    def examples(*files):
        names = [str(write_rows(tmp_path / f"{next(numbers)}.jsonl", rows)) for rows in files]
        return prepare(find_sources(names), FeedbackSettings(), encoder, tmp_path)

    return examples
