"""Scalar curves as TensorBoard event files."""

import time
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import RecordWriter
from tensorboardX.summary import scalar

from recsimu.storage.atomic import replace_atomically


def write_curves(directory: Path, steps: Mapping[int, Mapping[str, float]]) -> None:
    """Replace the event file in `directory` with one that has the named values of each of `steps`.

    `SummaryWriter` writes in a background thread. If a full disk kills that thread, its caller blocks indefinitely.
    """
    directory.mkdir(parents=True, exist_ok=True)
    with (
        replace_atomically(directory / "events.out.tfevents.recsimu") as temporary_path,
        closing(RecordWriter(str(temporary_path))) as writer,
    ):
        for step, values in steps.items():
            for name, value in values.items():
                writer.write(Event(wall_time=time.time(), step=step, summary=scalar(name, value)).SerializeToString())
