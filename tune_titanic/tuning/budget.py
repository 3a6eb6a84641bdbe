"""The time and trial limits of a search."""

import math
import time
from dataclasses import dataclass, field

DEFAULT_SECONDS = 60.0


@dataclass
class Budget:
    seconds: float
    trials: float
    start_time: float = field(default_factory=time.monotonic)
    reserved_seconds: float = 0.0
    """Seconds reserved for writing the results."""

    @classmethod
    def from_limits(cls, seconds: float | None, trials: int | None, start_time: float) -> "Budget":
        if seconds is None:
            seconds = DEFAULT_SECONDS if trials is None else math.inf
        return cls(seconds, math.inf if trials is None else trials, start_time)

    def get_elapsed_seconds(self) -> float:
        return time.monotonic() - self.start_time

    def get_remaining_seconds(self) -> float:
        """Return the seconds that remain for training, which exclude `reserved_seconds`."""
        return self.seconds - self.get_elapsed_seconds() - self.reserved_seconds
