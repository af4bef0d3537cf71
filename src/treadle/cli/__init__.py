"""The command line: parse, call, print."""

import os
import signal
import sys

from treadle.errors import PAUSED, TreadleError
from treadle.processes import MEETING, STOP_SIGNALS, heeded_signals


def _leave(number: int, _: object) -> None:
    """Outside a run there is nothing to save, and an exception raised into an import may crash it."""
    os._exit(PAUSED if sys.argv[1:2] == ["train"] else 1)


def main() -> None:
    for number in heeded_signals():
        signal.signal(number, _leave)
    from treadle.cli.commands import app

    try:
        app()
    except TreadleError as error:
        if MEETING not in os.environ:  # Rank 0 reports for the ranks that it started.
            print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.status)
    finally:
        for number in STOP_SIGNALS:  # The status is settled, and a late signal must not replace it.
            signal.signal(number, signal.SIG_IGN)
