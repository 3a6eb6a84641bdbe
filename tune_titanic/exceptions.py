"""The exceptions and warnings that are addressed to users, and helpers for their messages."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from signal import Signals


class UserError(ValueError):
    """An invalid file or argument. The message says what is wrong and how to correct it."""


class DataWarning(UserWarning):
    """A problem in a table that may degrade its predictions, or the way that it was handled."""


class SearchStopped(UserError):
    """A signal ended the search before it had an ensemble."""

    def __init__(self, message: str, signal: Signals = Signals.SIGINT) -> None:
        super().__init__(message)
        self.signal = signal


def describe_resource_exhaustion(error: BaseException | None, path: os.PathLike[str] | None = None) -> str | None:
    """Return a message if `error` or its cause is exhausted memory or disk space while processing `path`."""
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return f"This process ran out of memory{f' while working on {path}' if path else ''}."
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"{os.strerror(error.errno)}: {error.filename or path or 'the output'}. Free some space there."
    return describe_resource_exhaustion(error.__cause__, path) if error and not isinstance(error, UserError) else None


@contextmanager
def translate_resource_errors(path: os.PathLike[str] | None = None) -> Iterator[None]:
    """Turn exhausted memory or disk space while processing `path` into a `UserError`."""
    try:
        yield
    except Exception as error:
        if message := describe_resource_exhaustion(error, path):
            raise UserError(message) from error
        raise


def make_unknown_name_error(kind: str, name: str, known: Iterable[str]) -> UserError:
    """Return the error for a `name` that is not among `known`, which suggests the closest match."""
    names = list(known)
    folded = {other.casefold(): other for other in names}
    nearest = get_close_matches(name.casefold(), folded, n=1)
    hint = f" Did you mean {folded[nearest[0]]!r}?" if nearest else ""
    return UserError(f"There is no {kind} {name!r}.{hint} Choose from: {format_names(names, max_count=30)}.")


def format_names(names: Iterable[str], max_count: int = 8) -> str:
    """Quote and join `names` for a message, truncated after `most` names."""
    quoted = [repr(name[:60]) for name in names]
    suffix = f" and {len(quoted) - max_count:,} more" if len(quoted) > max_count else ""
    return ", ".join(quoted[:max_count]) + suffix
