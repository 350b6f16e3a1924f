"""A stopped clock for chat templates. Many write today's date, which would change every score overnight."""

import re
from datetime import datetime

NOW = datetime(2024, 7, 26)  # the date that LLaMA 3's templates fall back to
DIRECTIVE = re.compile(r"%-?[aAbBcCdDeFGhHIjmMpSTuVwxXyYzZ]")
CLOCK = re.compile(r"\{%- macro strftime_now\(format\) -%\}.*?\{%- endmacro \+%\}")


def stop_clock(template: str) -> str:
    """The clock becomes part of the template, so that saved models and exports carry it."""
    if "strftime_now" not in template or CLOCK.match(template):
        return template
    fills = "".join(f' | replace("{d}", "{NOW.strftime(d)}")' for d in sorted(set(DIRECTIVE.findall(template))))
    return "{%- macro strftime_now(format) -%}{{ format" + fills + " }}{%- endmacro +%}" + template


def date_patterns(template: str, opening: str) -> list[tuple[re.Pattern[str], str]]:
    """For each date in a rendered opening: what finds it on any other day, by the words before it, and its text."""
    patterns = []
    for date in map(NOW.strftime, re.findall(r"""strftime_now\(\s*["']([^"']+)["']""", template)):
        if (position := opening.find(date)) > 0:
            any_day = re.sub(
                r"[A-Za-z]+|\d+", lambda part: r"\d+" if part[0].isdigit() else "[A-Za-z]+", re.escape(date)
            )
            patterns.append((re.compile(f"(?<={re.escape(opening[max(position - 12, 0) : position])}){any_day}"), date))
    return patterns
