"""Keeping secrets out of files, logs and trackers."""

import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "<hidden>"
_SECRET_NAME = re.compile(
    r"secret|passw(or)?d|passphrase|credential|authorization|cookie|webhook|api[_-]?(key|token)"
    r"|(^|[^a-z])(auth|pwd|pass|dsn|headers|connection_string)$",
    re.IGNORECASE,
)
_SECRET_TEXT_NAME = re.compile(r"(token|key|key_?id)$", re.IGNORECASE)
_HARMLESS_NAME = re.compile(r"(pad|[be]os|unk|sep|cls|mask|blank)_token$|(sort|text|label|input|target)_key$")
_SECRET_TEXT = re.compile(
    r"\b(hf_[A-Za-z0-9]{30,}|(gh[pousr]_|github_pat_|sk-|wandb_v1_)[\w-]{20,}|A[KS]IA[A-Z0-9]{16})"
    r"|(?i:(?<=password=)|(?<=secret=)|(?<=token=)|(?<=api_key=)|(?<=bearer ))[^\s;&]+"
)


def without_credentials(text: str) -> str:
    """`text` with the user, password and query of each URL in it taken out."""
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", re.sub(r"(?<=://)[^\s/]*(?::[^\s@]*)?@", "", text))


def without_secrets(value: Any, name: str = "") -> Any:
    """`value` without what its name or its form marks as a secret, at any depth."""
    if _SECRET_NAME.search(name) and value is not None and not isinstance(value, bool):
        return HIDDEN
    if isinstance(value, Mapping):
        return {str(key): without_secrets(item, str(key)) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [without_secrets(item, name) for item in value]
    if value is None or isinstance(value, (int, float)):
        return value
    if _SECRET_TEXT_NAME.search(name) and not _HARMLESS_NAME.search(name):
        return HIDDEN
    return _SECRET_TEXT.sub(HIDDEN, without_credentials(str(value)))
