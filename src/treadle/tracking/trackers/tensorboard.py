"""TensorBoard, through its own writer, which needs neither torch nor TensorFlow."""

import logging
import textwrap
import time
from pathlib import Path
from typing import Any

import yaml
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from treadle.tracking.trackers.client import Row, Start


class Tracker:
    def __init__(self, start: Start) -> None:
        options, folder = dict(start.options), start.folder
        if shared := options.pop("log_dir", None):  # Runs in one folder would erase each other's steps.
            folder = Path(shared).expanduser() / f"{start.run_name}-{start.run_id[:8]}"
        # Files are read in the order of their names, which begin with the time in whole seconds.
        if any(folder.glob(f"events.out.tfevents.{int(time.time()):010}.*")):
            time.sleep(1)
        self._writer = EventFileWriter(str(folder), **options)
        self.rewind(start.step or -1)
        settings = textwrap.indent(yaml.safe_dump(start.settings, sort_keys=False, allow_unicode=True), "    ")
        self._add(start.step, summary=text_pb("settings", settings))
        self._writer.flush()
        start.tell(logging.INFO, f"view with `tensorboard --logdir {folder}`")

    def _add(self, step: int, **content: Any) -> None:
        self._writer.add_event(Event(wall_time=time.time(), step=step, **content))

    def log(self, rows: list[Row]) -> None:
        for step, values in rows:
            scalars = [Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
            self._add(step, summary=Summary(value=scalars))
        self._writer.flush()

    def rewind(self, step: int) -> None:
        """Readers drop what they have from the step of a START on."""
        self._add(step + 1, session_log=SessionLog(status=SessionLog.START))

    def send_code(self, archive: Path) -> None:
        """TensorBoard shows no files, so the archive just stays in the run's folder."""

    def close(self, finished: bool) -> None:
        self._writer.close()
