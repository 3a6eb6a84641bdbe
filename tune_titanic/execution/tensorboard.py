"""TensorBoard logs of each trial's learning curve, and a server for them."""

import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from tune_titanic.execution.process_state import set_log_level
from tune_titanic.learners.base import CurvePoint
from tune_titanic.storage.records import TrialRecord


def log_trial(log_directory: Path, record: TrialRecord) -> None:
    """Write the learning curve of `record`. Tune's own logger would show only the rungs."""
    from tensorboardX import SummaryWriter

    with SummaryWriter(str(log_directory / f"trial{record.number}")) as writer:
        for step, point in enumerate(record.curve, 1):
            for name, value in zip(CurvePoint._fields, point, strict=True):
                writer.add_scalar(f"ray/tune/{name}", value, step)


@contextmanager
def serve_logs(log_directory: Path) -> Iterator[str]:
    """Serve `log_directory` on loopback until exit, if TensorBoard is installed. Yield the text for the user."""
    log_directory.mkdir(exist_ok=True)
    command = f"tensorboard --logdir {shlex.quote(str(log_directory))}"
    if find_spec("tensorboard") is None:
        yield f"after `pip install tensorboard`, run `{command}` and open http://localhost:6006"
        return
    from tensorboard import program

    with set_log_level(("tensorboard", "werkzeug"), logging.ERROR):
        board = program.TensorBoard()
        board.configure(logdir=str(log_directory), host="127.0.0.1", load_fast="false")
        yield f"{board.launch()} during the search; afterwards, run `{command}`"
