"""The names of a task's weights, and the patterns that select them."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from treadle.errors import InputError

_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


def plain(name: str) -> str:
    """The name as it is in the task that nothing compiles or wraps."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def joined(module: str, key: str) -> str:
    """The name of a module's attribute. The root module's own name is empty."""
    return f"{module}.{key}".lstrip(".")


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested values under dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def comma_list(value: Any) -> Any:
    """For a setting that is a list: text is split at its commas, and a lone number is a list of one."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return [value] if isinstance(value, (int, float)) else value


def matches(name: str, pattern: str) -> bool:
    """Whether a shell-style pattern matches the name or one of the modules that hold it."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, pattern.rstrip(".") + ".*")


def select(names: Collection[str], patterns: Iterable[str], setting: str) -> set[str]:
    """The names that any pattern matches. A pattern that matches none is an error in `setting`."""
    chosen: set[str] = set()
    for pattern in patterns:
        found = {name for name in names if matches(name, pattern)}
        if not found:
            known = {name.rsplit(".", depth)[0] for name in names for depth in range(name.count(".") + 1)}
            nearest = sorted(name for name in known if name.endswith("." + pattern))[:3]
            nearest = nearest or difflib.get_close_matches(pattern, known, n=3, cutoff=0)
            raise InputError(f"{setting}: '{pattern}' matches nothing. The nearest names: {', '.join(nearest)}.")
        chosen |= found
    return chosen
