"""Which settings decide a run's weights, and so may not change when it resumes."""

import json
from collections.abc import Mapping
from typing import Any

import xxhash

from treadle.config.schema import Settings
from treadle.errors import InputError
from treadle.names import flatten

_DECISIVE = {
    "seed",
    "batch_size",
    "batch_length",
    "steps",
    "epochs",
    "optimizer",
    "schedule",
    "clip_norm",
    "rollback",
    "ema",
    "freeze",
    "init_from",
    "model",
    "data",
}
LENGTH = ("steps", "epochs")


def as_json(settings: Settings) -> dict[str, Any]:
    try:
        return settings.model_dump(mode="json", warnings=False)
    except ValueError as error:
        raise InputError(f"Settings are stored as YAML, so they must be plain data: {error}") from None


def trajectory(values: Mapping[str, Any]) -> dict[str, Any]:
    """The decisive part of settings in JSON form, under dotted keys."""
    flat = flatten({key: value for key, value in values.items() if key in _DECISIVE})
    return {k: v for k, v in flat.items() if not (k.startswith("ema.") and k.endswith(".evaluate"))}


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """A line of the form `key: old -> new` for each key that differs."""
    return {
        key: f"{key}: {before.get(key, '(not set)')} -> {now.get(key, '(not set)')}"
        for key in {**before, **now}
        if before.get(key) != now.get(key)
    }


def short_hash(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())[:10]
