"""The errors that Treadle raises on purpose. Each message names the cause and the remedy."""

import difflib
from collections.abc import Iterable, Sequence

PAUSED = 75
"""Exit status of a run that stopped early and resumes when its command is run again (EX_TEMPFAIL)."""


class TreadleError(Exception):
    """A failure whose message says all there is to say, so the command line prints no traceback."""

    status = 1


class InputError(TreadleError, ValueError):
    """Bad settings or input."""

    status = 2


class ChangedRunError(InputError):
    """The run folder holds a different job from the one that was asked for."""


class CheckpointError(TreadleError, OSError):
    """A checkpoint cannot be written or read."""


class DivergedError(TreadleError, RuntimeError):
    """Training cannot go on: its steps are not finite, or its loss keeps exploding."""


class RestartError(TreadleError):
    """All ranks must start again from the last checkpoint."""

    status = PAUSED


class ExampleError(RuntimeError):
    """An example could not be loaded. The user's own exception, if there was one, is its cause."""


def suggest(name: str, candidates: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that offers the nearest candidate, with a leading space; empty if none is near."""
    by_folded = {candidate.casefold(): candidate for candidate in candidates}
    nearest = difflib.get_close_matches(name.casefold(), by_folded, n=1, cutoff=cutoff)
    return f" Did you mean '{by_folded[nearest[0]]}'?" if nearest else ""


def listed(items: Sequence[object], most: int = 5, separator: str = ", ") -> str:
    """The first few items, and how many more there are."""
    more = [f"and {len(items) - most:,} more"] if len(items) > most else []
    return separator.join([*map(str, items[:most]), *more])


def brief(error: BaseException) -> str:
    """An exception as one short line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:200]}" if lines else type(error).__name__
