"""Salted hashes, under which a model stores ids and rare categories without holding their text.

The hash is 32-bit MurmurHash3, because ONNX Runtime can compute it inside a graph.
"""

from collections.abc import Iterable, Sequence

import mmh3
import numpy as np
from numpy.typing import NDArray

HASHED_KEY_PREFIX = " #"
"""The prefix of a key that is a hash. No cell starts with a space."""


def derive_salt(values: Iterable[str]) -> int:
    """Return a salt that differs between tables, and is the same whenever one table is searched."""
    return mmh3.hash("\n".join(sorted(values)), signed=False) >> 1


def hash_values(values: Sequence[str], salt: int) -> NDArray[np.uint32]:
    return np.fromiter((mmh3.hash(value, salt, False) for value in values), np.uint32, len(values))


def format_hashed_keys(values: Sequence[str], salt: int) -> list[str]:
    return [f"{HASHED_KEY_PREFIX}{value}" for value in hash_values(values, salt).tolist()]
