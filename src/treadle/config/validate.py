"""From plain data to `Settings`, with errors that name the key and the remedy."""

import typing
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from treadle.config.schema import Settings
from treadle.errors import InputError, suggest
from treadle.redaction import without_credentials

S = TypeVar("S", bound=Settings)

_SHORTHANDS = {
    "optimizer": "name",
    "schedule": "name",
    "keep": "last",
    "early_stopping": "patience",
    "rollback": "factor",
    "ema": "decay",
    "init_from": "path",
}
_OTHER_LENGTH = {"steps": "epochs", "epochs": "steps"}
_TEXT_ERRORS = ("string_type", "path_type")


def assign(values: Any, key: str, value: Any) -> Any:
    """A copy of `values` with `value` merged in at the dotted `key`."""
    head, _, rest = key.partition(".")
    if isinstance(values, list) and head.isdigit():
        if int(head) >= len(values):
            raise InputError(f"'{key}' names item {head} of a list of {len(values)}. Items count from 0.")
        return list(assign({str(index): item for index, item in enumerate(values)}, key, value).values())
    result = dict(values) if isinstance(values, Mapping) else {}
    if rest:
        result[head] = assign(result.get(head), rest, value)
    elif isinstance(value, Mapping) and isinstance(result.get(head), Mapping):
        for name, item in value.items():
            result[head] = assign(result[head], str(name), item)
    else:
        result[head] = value
    return result


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` under `changes`, whose keys may be dotted. A new length replaces the old, in either unit."""

    def spelled_out(values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        for key, value in values.items():
            short = key in _SHORTHANDS and isinstance(value, (str, int, float)) and not isinstance(value, bool)
            yield key, {_SHORTHANDS[key]: value} if short else value

    merged = dict(spelled_out(base))
    for key, value in spelled_out(changes):
        if key in _OTHER_LENGTH and value is not None and _OTHER_LENGTH[key] not in changes:
            merged.pop(_OTHER_LENGTH[key], None)
        merged = assign(merged, str(key), value)
    return merged


def sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if typing.get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from sections_in(argument)


def _keys(schema: type[BaseModel]) -> Iterator[str]:
    for name, field in schema.model_fields.items():
        yield name
        for section in sections_in(field.annotation):
            yield from (f"{name}.{key}" for key in _keys(section))


_FOREIGN = dict.fromkeys(("trainer", "callbacks", "logger", "paths", "tags"), "from-lightning.md")
_FOREIGN |= dict.fromkeys(("train_conf", "dataset_conf", "optim_conf", "scheduler_conf"), "from-funasr.md")


def _unknown(schema: type[Settings], key: str) -> str:
    known = list(_keys(schema))
    leaf = key.rpartition(".")[2].replace("learning_rate", "lr").replace("weight_decay", "optimizer")
    if guide := _FOREIGN.get(key.partition(".")[0]):
        return f"Unknown setting '{key}'. docs/{guide} maps such keys; your own go under model, data or vars."
    moved = [name for name in known if name.rpartition(".")[2] == leaf]
    hint = f" Did you mean '{moved[0]}'?" if len(moved) == 1 else suggest(key, known)
    return f"Unknown setting '{key}'.{hint or ' docs/settings.md lists them all.'}"


def _key_of(location: tuple[int | str, ...], values: Any) -> str:
    """The part of pydantic's location that the user wrote; the rest names members of unions."""
    parts = []
    for part in location:
        if (isinstance(values, Mapping) and part in values) or (isinstance(values, list) and isinstance(part, int)):
            parts.append(str(part))
            values = values[part]  # type: ignore[index]
    return ".".join(parts)


def validate(schema: type[S], values: Mapping[str, Any], typed: Mapping[str, str] | None = None) -> S:
    """Check `values`. `typed` has overrides as they were typed, for keys that turn out to want text."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        problems = error.errors()
    typed = typed or {}
    wants_text = {_key_of(p["loc"], values) for p in problems if p["type"] in _TEXT_ERRORS} & typed.keys()
    if wants_text:
        return validate(schema, merge(values, {key: typed[key] for key in wants_text}))

    reasons: dict[str, list[str]] = {}
    lines = []
    for problem in problems:
        key = _key_of(problem["loc"], values)
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should be", "give")
        if problem["type"] == "extra_forbidden":
            lines.append(_unknown(schema, key))
        elif problem["type"] == "missing":
            lines.append(f"The setting '{'.'.join(map(str, problem['loc']))}' is required.")
        else:
            shown = "" if isinstance(problem["input"], Mapping) else f"={problem['input']!r}"
            reasons.setdefault(f"{key}{shown}" or "Settings", []).append(reason)
    lines += [f"{subject}: {', or '.join(dict.fromkeys(found))}." for subject, found in reasons.items()]
    raise InputError(without_credentials("\n".join(lines)))


def given(settings: Settings) -> dict[str, Any]:
    """The settings that were set, without the defaults."""
    return settings.model_dump(exclude_unset=True)


def with_defaults(settings: S, defaults: Mapping[str, Any]) -> S:
    return validate(type(settings), merge(defaults, given(settings))) if defaults else settings


def stages_of(settings: S) -> list[S]:
    """The whole settings of each stage. A run without stages has one."""
    stages = []
    for index, changes in enumerate(settings.stages):
        shared = {"run_dir", "stages", "devices", "device", "mirror", "resume_from", "time_limit", "trackers"}
        if fixed := sorted(shared & changes.keys()):
            raise InputError(f"stages.{index} sets {fixed[0]}, which all stages share. Set it at the top level.")
        base: dict[str, Any] = given(settings) | ({"init_from": []} if index else {})
        try:
            stages.append(validate(type(settings), merge(base, changes)))
        except InputError as error:
            raise InputError(f"In stages.{index}: {error}") from None
    return stages or [settings]
