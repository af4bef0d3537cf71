"""FunASR's and Kaldi's manifests, as a list of utterances."""

import re
import urllib.request
from collections.abc import Iterator, Mapping
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

import treadle
from treadle.errors import listed, suggest
from treadle.media.cache import Source, made_once
from treadle.media.text import read_lines
from treadle.recipes.paraformer.settings import Data
from treadle.redaction import without_credentials

MAX_DOWNLOAD = 1 << 30


class Entry(NamedTuple):
    """A row as the manifest has it."""

    manifest: Path
    line: int
    key: str
    audio: str
    text: str

    @property
    def where(self) -> str:
        return f"{self.manifest}, line {self.line}"


class Utterance(NamedTuple):
    key: str
    source: Source
    text: str
    manifest: Path


def paths_of(data: Data) -> dict[str, str | None]:
    paths = {name: getattr(data, name) for name in ("train", "val", "val_text", "root")}
    return {name: path and str(path.expanduser().resolve()) for name, path in paths.items()}


def read_corpus(
    path: Path, text: Path | None, data: Data, labelled: bool = True, trained_with: Mapping[str, Any] | None = None
) -> list[Utterance]:
    """`text` holds a wav.scp's transcripts. Without `labelled`, none are needed.

    `trained_with` are `paths_of` a run's own data. What they say of its manifests does not bind another.
    """
    path, root_binds = path.expanduser(), True
    if trained_with and str(path.resolve()) not in (trained_with["train"], trained_with["val"]):
        text = None if paths_of(data)["val_text"] == trained_with["val_text"] else text
        root_binds = paths_of(data)["root"] != trained_with["root"]
    if (path / "wav.scp").is_file():
        path = path / "wav.scp"
    if path.suffix.lower() == ".scp":
        entries = _kaldi_entries(path, text, labelled)
    elif text:
        raise treadle.InputError(f"{text} goes with a wav.scp, but {path} holds its own transcripts. Leave it out.")
    else:
        entries = _json_entries(path, labelled)
    roots: dict[Path, Path] = {}
    return [
        Utterance(entry.key, Source([_locate(entry, data, roots, root_binds)], entry.where), entry.text, entry.manifest)
        for entry in entries
    ]


def _field(row: dict[str, Any], name: str, where: str) -> str:
    if name not in row:
        raise treadle.InputError(f"{where}, has no '{name}'.{suggest(name, row)} Add it.")
    if type(row[name]) not in (str, int):
        raise treadle.InputError(f"{where}: '{name}' is {str(row[name])[:80]}, which is not text. Put it in quotes.")
    return str(row[name])


def _json_entries(path: Path, labelled: bool) -> Iterator[Entry]:
    """`source_len` and `target_len` are not read: the audio and the text say what they are."""
    for file, line, row in treadle.Manifest(path).rows():
        where = f"{file}, line {line}"
        audio = _field(row, "source", where).strip()
        yield Entry(file, line, str(row.get("key", audio)), audio, _field(row, "target", where) if labelled else "")


def _table(path: Path) -> dict[str, tuple[int, str]]:
    """The line number and the rest of the line, by the first word."""
    table: dict[str, tuple[int, str]] = {}
    for number, line in read_lines(path):
        key, *rest = line.split(maxsplit=1)
        if key in table:
            raise treadle.InputError(f"{path}, line {number}: '{key}' is also on line {table[key][0]}. Remove one.")
        table[key] = number, "".join(rest)
    if not table:
        raise treadle.InputError(f"{path} has no lines. Check the path.")
    return table


def _kaldi_entries(path: Path, text: Path | None, labelled: bool) -> Iterator[Entry]:
    audio = _table(path)
    if path.name == "wav.scp" and (segments := path.with_name("segments")).exists():
        raise treadle.InputError(f"{segments} cuts the recordings into utterances. Write each to a file of its own.")
    texts = dict.fromkeys(audio, (0, ""))
    if labelled:
        stem = path.stem.removesuffix("wav")
        beside = (path.with_name(stem + name) for name in ("text", "text.txt"))
        if not (text := text or next((file for file in beside if file.is_file()), None)):
            raise treadle.InputError(
                f"There is no {stem}text beside {path}. Name its transcripts with data.train_text or data.val_text."
            )
        texts = _table(text)
        for file, own, other, others in ((path, audio, text, texts), (text, texts, path, audio)):
            if alone := [f"'{key}' (line {number})" for key, (number, _) in own.items() if key not in others]:
                raise treadle.InputError(f"{other} lacks {listed(alone)} of {file}. Add those lines, or remove them.")
    for key, (number, file_name) in audio.items():
        if not file_name or file_name.endswith("|"):
            raise treadle.InputError(
                f"{path}, line {number}: give an id, a space and an audio file's path. Commands are not run."
            )
        yield Entry(path, number, key, file_name.strip('"'), texts[key][1])


def _locate(entry: Entry, data: Data, roots: dict[Path, Path], root_binds: bool) -> Path:
    if re.match(r"\w\w+://", entry.audio):
        return _download(entry, data.fetch)
    path = Path(entry.audio)
    if path.is_absolute() or (data.root and (root_binds or not (entry.manifest.parent / path).exists())):
        return (data.root or Path()).expanduser() / path
    if entry.manifest not in roots:
        beside = entry.manifest.parent
        found = [root for root in (beside, Path()) if (root / path).exists()]
        if len(found) == 2 and not (beside / path).samefile(path):
            raise treadle.InputError(
                f"{entry.where}: {path} is both in {beside} and in the working directory. Choose with data.root."
            )
        if not found:
            raise treadle.InputError(
                f"{entry.where}: {path} is neither in {beside} nor in the working directory. Mend the path, or say "
                "where such paths start with data.root."
            )
        roots[entry.manifest] = found[0]
    return roots[entry.manifest] / path


def _download(entry: Entry, allowed: bool) -> Path:
    url, shown = entry.audio, without_credentials(entry.audio)
    if not url.startswith(("http://", "https://")):
        raise treadle.InputError(f"{entry.where}: {shown} is not a path or an http(s) URL. Download it first.")
    if not allowed:
        raise treadle.InputError(f"{entry.where}: {shown} is a URL. Set data.fetch=true to download such audio.")

    def save(path: Path) -> None:
        try:
            with urllib.request.urlopen(url, timeout=60) as response:
                audio, missing = response.read(MAX_DOWNLOAD), response.length
        except (OSError, ValueError, HTTPException) as error:
            raise treadle.InputError(f"{entry.where}: cannot fetch {shown}: {error}. Check the URL.") from None
        if missing or len(audio) == MAX_DOWNLOAD:
            raise treadle.InputError(f"{entry.where}: {shown} broke off, or is over 1 GiB. Try again, or cut it.")
        path.write_bytes(audio)

    return made_once(f"downloads/{xxhash.xxh3_128_hexdigest(url.encode())}", save)
