"""Texts as sets of hashed words, word pairs and character n-grams."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

BUCKET_COUNT = 2**20
_BATCH_CHARACTERS = 250_000
"""Hashing needs about 100 bytes of memory per byte of text."""
_BATCH_TEXTS = 2048
_CHARACTER_NGRAM_SIZES = (3, 5)
"""In bytes, so that the shorter is one character of Chinese."""
_HASH_BASE = np.uint64(0x9E3779B97F4A7C15)
_HASH_BASE_INVERSE = np.uint64(pow(int(_HASH_BASE), -1, 2**64))
_IS_LETTER = np.array([byte > 127 or chr(byte).isalnum() for byte in range(256)])


def truncate_text(text: str, head_length: int, tail_length: int) -> str:
    """Return the first `head_length` and last `tail_length` characters of `text`, or all of `text` if it fits."""
    if len(text) <= head_length + tail_length:
        return text
    return f"{text[:head_length]} {text[-tail_length:]}" if tail_length else text[:head_length]


def split_into_batches(texts: list[str], head_length: int, tail_length: int) -> Iterator[list[str]]:
    """Yield the truncated `texts` in one or more batches that `hash_ngrams` can process in bounded memory."""
    batch: list[str] = []
    size = 0
    for text in texts:
        if size >= _BATCH_CHARACTERS or len(batch) == _BATCH_TEXTS:
            yield batch
            batch, size = [], 0
        batch.append(truncate_text(text, head_length, tail_length))
        size += len(batch[-1])
    yield batch


def hash_ngrams(texts: list[str]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return each distinct pair of a text's index and a bucket, sorted. The lower half of the buckets is for words."""
    normalized = pc.utf8_lower(pc.utf8_normalize(pa.array(texts, pa.string()), "NFKC"))
    padded = pc.replace_substring_regex(pc.binary_join_element_wise("", normalized, "", " "), r"\s+", " ")
    lengths = pc.binary_length(padded).to_numpy()
    data = np.frombuffer(padded.buffers()[2] or b"", np.uint8)[: lengths.sum()]
    text_indices = np.arange(len(texts)).repeat(lengths)

    # A polynomial hash of any substring is computed from two prefix sums.
    prefix_sums = np.concatenate([np.zeros(1, np.uint64), (np.full(len(data), _HASH_BASE).cumprod() * data).cumsum()])
    inverse_powers = np.full(len(data), _HASH_BASE_INVERSE).cumprod()
    starts, stops = (np.flatnonzero(np.diff(_IS_LETTER[data])) + 1).reshape(-1, 2).T
    word_hashes = (prefix_sums[stops] - prefix_sums[starts]) * inverse_powers[starts]
    is_same_text = text_indices[starts[:-1]] == text_indices[starts[1:]]
    keys = [
        _pack_bucket_keys(text_indices[starts], word_hashes, 0),
        _pack_bucket_keys(text_indices[starts[1:]], word_hashes[:-1] * _HASH_BASE_INVERSE ^ word_hashes[1:], 0)[
            is_same_text
        ],
    ]
    for size in (size for size in _CHARACTER_NGRAM_SIZES if size <= len(data)):
        count = len(data) - size + 1
        ngram_hashes = (prefix_sums[size:] - prefix_sums[:count]) * inverse_powers[:count]
        keys.append(
            _pack_bucket_keys(text_indices[:count], ngram_hashes, BUCKET_COUNT // 2)[
                text_indices[:count] == text_indices[size - 1 :]
            ]
        )
    ordered = np.sort(np.concatenate(keys))
    return np.divmod(ordered[np.diff(ordered, prepend=-1) > 0], BUCKET_COUNT)


def _pack_bucket_keys(texts: NDArray[np.int64], hashes: NDArray[np.uint64], first_bucket: int) -> NDArray[np.int64]:
    mixed = (hashes ^ (hashes >> np.uint64(31))) * _HASH_BASE
    return texts * BUCKET_COUNT + first_bucket + (mixed >> np.uint64(45)).astype(np.int64)
