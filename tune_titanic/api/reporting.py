"""The messages of a search: printed on the console, and sent to the package logger."""

import logging
from collections.abc import Iterable

from tune_titanic.storage.records import TrialRecord
from tune_titanic.visualization.console import Console

_LOGGER = logging.getLogger("tune_titanic")


class LoggingConsole(Console):
    """A console that also logs each line at INFO, even if it is quiet."""

    def log(self, line: str) -> None:
        _LOGGER.info("%s", line)
        super().log(line)


class FailureLogger:
    """Logs each trial that fails during a search once, at WARNING, with its parameters and traceback."""

    def __init__(self, earlier_records: Iterable[TrialRecord]) -> None:
        self._logged_numbers = {record.number for record in earlier_records if record.state == "failed"}

    def log_new_failures(self, records: Iterable[TrialRecord]) -> None:
        for record in records:
            if record.state == "failed" and record.number not in self._logged_numbers:
                self._logged_numbers.add(record.number)
                _LOGGER.warning(
                    "Trial %d of %r failed with parameters %r: %s",
                    record.number,
                    record.learner,
                    record.hyperparameters,
                    f"{record.reason}\n{record.traceback}".rstrip(),
                )
