"""The settings of the feedback reader. Imports no torch."""

from typing import Literal

from launcher.settings.base import WordMap, Words, option
from recipes.common.settings import FileSettings


class FeedbackSettings(FileSettings):
    """How to read feedback."""

    verdicts: WordMap = option({}, "what a verdict's values mean: first=1,second=2,tie=0, or probability=first")
    attributes: Words = option((), "rating columns (default: those with usual names)")
    margin: Literal["column", "ratings", "none"] = option("column", "a pair's margin: its column, or its two ratings")
