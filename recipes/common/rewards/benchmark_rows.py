"""Where a public benchmark's row belongs, from the columns that its authors gave it."""

from typing import Any

from xxhash import xxh3_64_intdigest

RM_BENCH, JUDGEBENCH = "rm-bench/", "judgebench/"
RM_BENCH_DOMAINS = ("chat", "math", "code", "safety")
JUDGEBENCH_CATEGORIES = frozendict(
    {"mmlu-pro": "knowledge", "livebench-reasoning": "reasoning", "livebench-math": "math", "livecodebench": "coding"}
)


def benchmark_place(values: dict[str, Any], subset: str) -> tuple[str, int]:
    """The row's subset, and a hash that it shares with the row that it is scored with, or 0."""
    role, _, number = str(values.get("id")).partition(":")
    if subset == "Ties" and role in ("ref", "tied"):
        return subset, xxh3_64_intdigest(number.encode(errors="replace")) & ~1 | (role == "tied")
    domain = str(values.get("domain")).partition("-")[0]
    sides = [values.get("chosen"), values.get("rejected")]
    if domain in RM_BENCH_DOMAINS and all(isinstance(side, list) and [*map(type, side)] == [str] * 3 for side in sides):
        return RM_BENCH + domain, 0
    if {"pair_id", "response_A", "response_B"} <= values.keys():
        for source, category in JUDGEBENCH_CATEGORIES.items():
            if str(values.get("source")).startswith(source):
                return JUDGEBENCH + category, 0
    return subset, 0
