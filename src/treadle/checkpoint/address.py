"""A mirror's URL: where it points, what it tells the client, and which of that is secret."""

import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from treadle.errors import CheckpointError, InputError, suggest
from treadle.redaction import without_credentials

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "hf": "hub"}
_PARTS = re.compile(r"(?:(?P<login>[^\s/]*(?::[^\s@]*)?)@)?(?P<place>[^?]*)\??(?P<query>.*)", re.DOTALL)
_SECRET_VARIABLE = re.compile(r"TOKEN|SECRET|KEY|PASSW|CREDENTIAL|CONNECTION_STRING", re.IGNORECASE)
_SECRET_TEXT = re.compile(r"\bhf_[A-Za-z0-9]{16,}|\bA[KS]IA[A-Z0-9]{16}|(?<=Bearer )\S+")


class Address:
    """Checked without the network. Its `str` has no credentials."""

    def __init__(self, url: str) -> None:
        protocol, separator, rest = url.partition("://")
        self.options: dict[str, Any] = {}
        """Arguments for the fsspec file system."""
        self._secrets: list[str] = []
        if not separator and (slip := re.match(r"(s3|gs|gcs|hf):", url)):
            raise InputError(f"mirror: write {slip[1]}:// with two slashes, and pass it as a str, not a Path.")
        if not separator or protocol in ("file", "local"):
            self.protocol = "file"
            self.location = self._shown = str(Path(rest or url).expanduser().resolve())
            return
        _check_protocol(protocol)
        parts = _PARTS.fullmatch(rest)
        assert parts is not None
        self.protocol, self._shown = protocol, f"{protocol}://{parts['place']}"
        if not parts["place"].strip("/"):
            raise InputError(f"mirror: {self} names no place. Write {protocol}://NAME/FOLDER.")
        self.location = self._shown
        for pair in filter(None, parts["query"].split("&")):
            name, _, value = pair.partition("=")
            self.options[name] = {"true": True, "false": False}.get(value.lower(), unquote(value))
            if not name.startswith("endpoint"):
                self._secrets.append(value or name)
        if login := parts["login"]:
            user, _, password = login.partition(":")
            self._secrets += [user, password]
            # These clients would take the login for a part of the bucket's name.
            if _EXTRAS.get(protocol) == "s3":
                self.options |= {"key": unquote(user), "secret": unquote(password)}
            elif self.is_bucket:
                self.options["token"] = unquote(password or user)
            else:
                self.location = f"{protocol}://{login}@{parts['place']}"

    def __str__(self) -> str:
        return self._shown

    @property
    def is_bucket(self) -> bool:
        """Whether folders there are mere prefixes of names."""
        return self.protocol in _EXTRAS

    def describe(self, error: BaseException) -> str:
        """An exception as one short line, without this URL's credentials or the environment's."""
        if isinstance(error, CheckpointError):  # Its advice is about the run folder's disk.
            error = error.__cause__ or error
        secrets = {form for secret in self._secrets for form in (secret, unquote(secret)) if len(form) > 2}
        secrets |= {text for name, text in os.environ.items() if _SECRET_VARIABLE.search(name) and text[5:]}
        text = str(error)
        for secret in sorted(secrets, key=len, reverse=True):
            text = text.replace(secret, "***")
        # Shortened last, since half a secret would not be recognised.
        line = " ".join(_SECRET_TEXT.sub("***", without_credentials(text)).split())
        return f"{type(error).__name__}: {line[:300]}".rstrip(":. ")


def _check_protocol(protocol: str) -> None:
    import fsspec

    try:
        fsspec.get_filesystem_class(protocol)
    except ValueError:
        raise InputError(
            f"mirror: there is no protocol '{protocol}'.{suggest(protocol, fsspec.available_protocols())} "
            "Give a path, or a URL that starts with s3://, gs://, hf:// or another of fsspec's protocols."
        ) from None
    except ImportError as error:
        remedy = f"Run: pip install 'treadle[{_EXTRAS[protocol]}]'" if protocol in _EXTRAS else error
        raise InputError(f"mirror: {protocol}:// needs a package that is not installed. {remedy}") from None
