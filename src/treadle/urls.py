"""Keeping the secrets that URLs may carry out of files and logs."""

import re


def without_credentials(text: str) -> str:
    """`text` with the user, password and query of each URL in it taken out."""
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", re.sub(r"(?<=://)[^\s/]*(?::[^\s@]*)?@", "", text))
