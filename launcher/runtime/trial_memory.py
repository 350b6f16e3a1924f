"""What a sweep's rank keeps from one trial to the next. Outside a sweep, nothing is kept."""

from collections.abc import Callable
from typing import Any

in_sweep = False
_latest: dict[str, tuple[str, Any]] = {}


def reused[T](kind: str, key: str, compute: Callable[[], T]) -> T:
    """The trial before's result of this kind, if it had the same key. A slot's ranks all ran that trial."""
    if not in_sweep:
        return compute()
    if kind not in _latest or _latest[kind][0] != key:
        _latest[kind] = key, compute()
    result: T = _latest[kind][1]
    return result
