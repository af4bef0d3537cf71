"""Users' text files."""

from pathlib import Path

from treadle.errors import InputError

MAX_BYTES = 1 << 31


def read_text(path: Path) -> str:
    """UTF-8, with or without a byte-order mark, and with any line ends turned into \\n."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over 2 GiB, the limit for a text file. Split it.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"{path}, line {line}, is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path} holds zero bytes, as UTF-16 and binary files do. Save it as UTF-8 text.")
    return text


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Each line that is not blank, stripped, with its number."""
    return [(number, text) for number, line in enumerate(read_text(path).split("\n"), 1) if (text := line.strip())]
