"""python -m launcher doctor|sweep|compare|dashboard|cache"""

import pkgutil
import sys
from typing import Literal

from launcher import cache
from launcher.errors import UserError, exit_on_stop
from launcher.settings.base import Folder, Section, default_cache_dir, option
from launcher.settings.parse import parse

COMMANDS = frozendict(
    {
        "doctor": (
            "launcher.doctor.command:main",
            "check this machine: binding, an all-reduce, and the precisions that work",
        ),
        "sweep": ("launcher.sweep.command:main", "run a sweep over a pool of GPUs"),
        "compare": ("launcher.sweep.leaderboard:main", "rank any runs, showing the settings that differ"),
        "dashboard": ("launcher.sweep.dashboard:main", "save a wandb dashboard for a sweep"),
        "cache": ("launcher.__main__:manage_cache", "list or clear the cache"),
    }
)


class CacheSettings(Section):
    """List or clear the cache. What is cleared is computed again when a run needs it."""

    action: Literal["list", "clear"] = option(..., "list or clear")
    key: str = option("", "clear only the entries whose key begins with this")
    cache_dir: Folder = option(default_cache_dir(), "the cache")


def manage_cache(argv: list[str]) -> None:
    settings = parse(CacheSettings, argv or ["list"], "python -m launcher cache", positionals=["action"])
    if settings.action == "list":
        cache.show(settings.cache_dir)
    else:
        cache.clear(settings.cache_dir, settings.key)


def main(argv: list[str]) -> None:
    with exit_on_stop():
        if not argv or argv[0] in ("-h", "--help"):
            print("usage: python -m launcher COMMAND [--help]\n")
            print("\n".join(f"  {name:11}{text}" for name, (_, text) in COMMANDS.items()))
        elif argv[0] not in COMMANDS:
            raise UserError(f"There is no command {argv[0]}. Choose from: {', '.join(COMMANDS)}.")
        else:
            pkgutil.resolve_name(COMMANDS[argv[0]][0])(argv[1:])


if __name__ == "__main__":
    main(sys.argv[1:])
