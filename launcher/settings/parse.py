"""Flags and a settings file, turned into validated settings."""

import argparse
import ast
import difflib
import functools
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

import yaml
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from launcher.errors import UserError
from launcher.settings.base import RunSettings, Section, flatten


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read {path} as YAML: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold `name: value` lines.")
    return content


def fields(schema: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in schema.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from fields(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in choices(part)]


def _mapping(text: str) -> dict[str, Any] | None:
    """From JSON, from Python's spelling, which a wandb agent uses, or from YAML."""
    for read in (json.loads, ast.literal_eval, yaml.safe_load):
        with suppress(ValueError, TypeError, SyntaxError, yaml.YAMLError):
            if text.lstrip().startswith("{") and isinstance(found := read(text), dict):
                return found
    return None


class _SectionFlag(argparse.Action):
    """`--train="{'epochs': 2}"`, which is how a wandb agent passes nested parameters."""

    def __call__(self, _: object, namespace: argparse.Namespace, text: Any, *__: object) -> None:  # type: ignore[override]
        if (values := _mapping(text or "")) is None:
            raise UserError(f"There is no setting --{self.dest}. Did you mean --{self.metavar}?")
        vars(namespace).update({f"{self.dest}.{key}".replace("-", "_"): value for key, value in values.items()})


@functools.cache  # a sweep parses the flags of every trial before it starts
def _parser(schema: type[Section], prog: str, positionals: tuple[str, ...], epilog: str) -> Parser:
    parser = Parser(
        prog=prog,
        usage=" ".join([prog, *map(str.upper, positionals), "[flags]"]),
        description=schema.__doc__,
        epilog=epilog,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    if issubclass(schema, RunSettings):
        text = "recipe YAML, a preset's name or JSON text; flags and a later --settings win over it"
        parser.add_argument("--settings", metavar="FILE", action="append", help=text)
    groups: dict[str, Any] = {"": parser}
    for name, field in fields(schema):
        shown = isinstance(field.default, str | int | float) and field.default is not False
        text = f"{field.description}{f' (default: {field.default})' if shown else ''}".replace("%", "%%")
        if name in positionals:
            parser.add_argument(name, metavar=name.upper(), help=text)
            continue
        section = name.rpartition(".")[0]
        if section not in groups:
            groups[section] = parser.add_argument_group(section)
            parser.add_argument(f"--{section}", action=_SectionFlag, metavar=name, help=argparse.SUPPRESS)
        shape: dict[str, Any] = {"metavar": "|".join(choices(field.annotation)) or "X"}
        if field.annotation in (bool, bool | None):
            shape = {"nargs": "?", "const": True, "metavar": "BOOL"}
        elif get_origin(field.annotation) in (tuple, dict):
            shape["nargs"] = "+"
        groups[section].add_argument(f"--{name}", dest=name, help=text, **shape)
    return parser


def _settings_file(name: str, presets: Path | None) -> dict[str, Any]:
    if (inline := _mapping(name)) is not None:
        return flatten(inline)
    shipped = {path.stem: path for path in presets.glob("*.yaml")} if presets else {}
    path = Path(name) if Path(name).is_file() else shipped.get(name)
    if path is None:
        raise UserError(f"--settings {name} is no file and no preset. Presets: {', '.join(sorted(shipped)) or 'none'}.")
    return flatten(read_yaml(path))


def _unknown(name: str, known: Sequence[str]) -> UserError:
    same_ending = [flag for flag in known if flag.endswith(f".{name}")]
    close = same_ending or difflib.get_close_matches(name, known, 1)
    hint = f"Did you mean --{close[0]}?" if close else "See --help."
    return UserError(f"There is no setting --{name}. {hint}")


def _validate[S: Section](schema: type[S], values: dict[str, Any]) -> S:
    known = dict(fields(schema))
    nested: dict[str, Any] = {}
    for name, value in values.items():
        if name not in known:
            raise _unknown(name, list(known))
        if value in (None, "None", ["None"]):  # the words are how a wandb agent spells null
            takes_null = known[name].default in (None, ()) or type(None) in get_args(known[name].annotation)
            value = None if takes_null else "none"
        section, _, key = name.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[key] = value
    try:
        return schema.model_validate(nested)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            flag = ".".join(map(str, problem["loc"][:2]))
            flag = flag if flag in known else flag.partition(".")[0]
            message = problem["msg"].removeprefix("Value error, ")
            problems.append(f"--{flag} {values.get(flag, '')}: {message}" if flag in known else message)
        raise UserError("\n".join(problems)) from error


def parse[S: Section](
    schema: type[S],
    argv: Sequence[str],
    prog: str,
    *,
    positionals: Sequence[str] = (),
    presets: Path | None = None,
    epilog: str = "",
) -> S:
    argv = [with_underscores(word) for word in argv]
    namespace, extra = _parser(schema, prog, tuple(positionals), epilog).parse_known_args(argv)
    if extra and extra[0].startswith("--"):
        raise _unknown(extra[0][2:].partition("=")[0], [name for name, _ in fields(schema)])
    if extra:
        raise UserError(f"Did not expect {extra[0]!r}. See {prog} --help.")
    flags = vars(namespace)
    files = [_settings_file(name, presets) for name in flags.pop("settings", [])]
    return _validate(schema, {name: value for source in (*files, flags) for name, value in source.items()})


def with_underscores(word: str) -> str:
    name, equals, value = word.partition("=")
    return f"--{name[2:].replace('-', '_')}{equals}{value}" if word.startswith("--") and " " not in name else word
