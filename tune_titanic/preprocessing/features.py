"""Fitted transforms, each from one column's values to one or more columns of the encoded table."""

from base64 import b64decode, b64encode
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, model_validator

from tune_titanic.preprocessing.hashing import format_hashed_keys
from tune_titanic.preprocessing.ngrams import BUCKET_COUNT, hash_ngrams, split_into_batches
from tune_titanic.schema.categories import Categories, CategoryIndex

Role = Literal["plain", "scaled", "ranked", "levels", "value_rate", "many_levels", "pairs", "group_by", "arithmetic"]
"""How models use an encoded column: always (`plain`), as one of two encodings of a number (`scaled`, `ranked`), one-hot
(`levels`), or only if a hyperparameter enables it (the others).
"""
SOFT_CLIP_LIMIT = 3.0
_Bytes = Annotated[
    bytes,
    BeforeValidator(lambda value: b64decode(value) if isinstance(value, str) else value),
    PlainSerializer(lambda data: b64encode(data).decode(), when_used="json"),
]


class _Feature(BaseModel):
    model_config = ConfigDict(extra="forbid")

    column: str
    role: Role = "plain"

    @property
    def width(self) -> int:
        return 1


class ScaledFeature(_Feature):
    """(value - center) / scale. With `squash`, it is soft-clipped to (-3, 3)."""

    kind: Literal["scaled"] = "scaled"
    fill: float
    center: float = 0.0
    scale: float = 1.0
    squash: bool = False

    def encode(self, values: Any) -> NDArray[np.floating]:
        z = (np.where(np.isnan(values), self.fill, values) - self.center) / self.scale
        z = np.minimum(np.maximum(z, -1e15), 1e15).astype(np.float32)
        return z / np.sqrt(1 + (z / SOFT_CLIP_LIMIT) ** 2) if self.squash else z


class QuantileFeature(_Feature):
    """The value's quantile among the training values, scaled to [-1, 1] and interpolated linearly between `knots`."""

    kind: Literal["ranked"] = "ranked"
    fill: float
    knots: list[float]
    ranks: list[float]

    @model_validator(mode="after")
    def _check_knots(self) -> Self:
        if not 0 < len(self.knots) == len(self.ranks):
            raise ValueError(f"`knots` and `ranks` of {self.column!r} must have the same nonzero length")
        return self

    @cached_property
    def _arrays(self) -> NDArray[np.floating]:
        return np.array([self.knots, self.ranks])

    def encode(self, values: Any) -> NDArray[np.floating]:
        return np.interp(np.where(np.isnan(values), self.fill, values), self._arrays[0], self._arrays[1])


class MissingIndicator(_Feature):
    """1 where a number is missing."""

    kind: Literal["gap"] = "gap"

    def encode(self, values: Any) -> NDArray[np.floating]:
        return np.isnan(values).astype(np.float32)


class _KeyedFeature(_Feature):
    keys: list[str] | list[float]
    """Categories, or numbers in ascending order."""
    salt: int | None = Field(None, ge=0, lt=2**31)
    """Set if some keys are salted hashes of their categories."""

    @cached_property
    def _category_index(self) -> CategoryIndex:
        return CategoryIndex([str(key) for key in self.keys])

    @cached_property
    def _key_index(self) -> dict[Any, int]:
        return {key: index for index, key in enumerate(self.keys)}

    @cached_property
    def _numeric_keys(self) -> NDArray[np.float32]:
        return np.array([*self.keys, np.nan], np.float32)

    def find_key_indices(self, values: Any) -> NDArray[np.integer]:
        """Return the index in `keys` of each of `values`, or `len(keys)` if absent. Numbers are compared as float32."""
        if isinstance(values, Categories):
            indices = self._category_index(values)
            if self.salt is not None:
                unknown = values[indices == len(self.keys)]
                hashed = [
                    self._key_index.get(key, len(self.keys))
                    for key in format_hashed_keys(unknown.categories, self.salt)
                ]
                indices[indices == len(self.keys)] = np.array(hashed, np.int32)[unknown.codes]
            return indices
        keys, float32_values = self._numeric_keys, values.clip(-1e38, 1e38).astype(np.float32)
        indices = np.searchsorted(keys[:-1], float32_values)
        return np.where(keys[indices] == float32_values, indices, len(self.keys))


class OrdinalFeature(_KeyedFeature):
    """A category's code, which models expand to one-hot inputs. An unknown category sets none of them."""

    kind: Literal["coded"] = "coded"

    def encode(self, values: Any) -> NDArray[np.floating]:
        return self.find_key_indices(values).astype(np.float32)


class LookupFeature(_KeyedFeature):
    """A lookup in `table`, which has a row for each key and a last row for all other values."""

    kind: Literal["lookup"] = "lookup"
    table: list[list[float]]

    @model_validator(mode="after")
    def _check_table(self) -> Self:
        if len(self.table) != len(self.keys) + 1 or len(set(map(len, self.table))) != 1:
            raise ValueError(f"`table` of {self.column!r} must have len(keys) + 1 rows of equal length")
        return self

    @property
    def width(self) -> int:
        return len(self.table[0])

    @cached_property
    def _table_array(self) -> NDArray[np.float32]:
        return np.array(self.table, np.float32)

    def encode(self, values: Any) -> NDArray[np.floating]:
        return self._table_array.take(self.find_key_indices(values), axis=0)


class TextScores(_Feature):
    """A linear model's scores for a text's TF-IDF, and the logarithm of its length.

    The arrays are little-endian: for each n-gram its bucket (uint32), its IDF and its coefficients (float16).
    """

    kind: Literal["text"] = "text"
    buckets: _Bytes
    idf: _Bytes
    coefficients: _Bytes
    median_log_length: float
    head_length: int = Field(2000, gt=0)
    tail_length: int = Field(0, ge=0)
    """The number of characters read from the start and from the end of a text. The defaults are of formats 1 and 2."""

    @model_validator(mode="after")
    def _check_arrays(self) -> Self:
        buckets, size = np.frombuffer(self.buckets, "<u4"), len(self.idf)
        if not 0 < size == 2 * len(buckets) or len(self.coefficients) % size or buckets.max() >= BUCKET_COUNT:
            raise ValueError(f"`buckets`, `idf` and `coefficients` of {self.column!r} are inconsistent")
        return self

    @property
    def width(self) -> int:
        return len(self.coefficients) // len(self.idf) + 1

    @cached_property
    def _index_of_bucket(self) -> NDArray[np.int32]:
        indices, buckets = np.full(BUCKET_COUNT, -1, np.int32), np.frombuffer(self.buckets, "<u4")
        indices[buckets] = np.arange(len(buckets))
        return indices

    @cached_property
    def _coefficients(self) -> NDArray[np.float32]:
        return np.frombuffer(self.coefficients, "<f2").astype(np.float32).reshape(-1, self.width - 1)

    def replace_coefficients(self, coefficients: NDArray[np.floating]) -> "TextScores":
        return TextScores(**self.model_dump() | {"coefficients": coefficients.astype("<f2").tobytes()})

    def iterate_matrices(self, texts: list[str]) -> Iterator[Any]:
        """Yield a sparse TF-IDF matrix, [texts, n-grams] with rows of norm 1, for each batch of `texts`."""
        from scipy.sparse import csr_array

        idf = np.frombuffer(self.idf, "<f2")
        for batch in split_into_batches(texts, self.head_length, self.tail_length):
            rows, buckets = hash_ngrams(batch)
            indices = self._index_of_bucket[buckets]
            rows, indices = rows[indices >= 0], indices[indices >= 0]
            values = idf[indices].astype(np.float32)
            values /= np.sqrt(np.bincount(rows, values**2))[rows]
            starts = np.searchsorted(rows, np.arange(len(batch) + 1)).astype(np.int32)
            yield csr_array((values, indices, starts), shape=(len(batch), len(idf)))

    def compute_scores(self, texts: list[str], coefficients: NDArray[np.float32]) -> NDArray[np.float32]:
        return np.concatenate([matrix @ coefficients for matrix in self.iterate_matrices(texts)])

    def encode_lengths(self, texts: list[str]) -> NDArray[np.floating]:
        return (np.log1p(list(map(len, texts))) - self.median_log_length).clip(-SOFT_CLIP_LIMIT, SOFT_CLIP_LIMIT)

    def encode(self, values: Any) -> NDArray[np.floating]:
        by_category = np.column_stack(
            [self.compute_scores(values.categories, self._coefficients), self.encode_lengths(values.categories)]
        )
        return by_category[values.codes]


Feature = Annotated[
    ScaledFeature | QuantileFeature | MissingIndicator | OrdinalFeature | LookupFeature | TextScores,
    Field(discriminator="kind"),
]
