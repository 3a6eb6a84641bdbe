"""A linear model of the target on the TF-IDF of a free-text column."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tune_titanic.preprocessing.features import TextScores
from tune_titanic.preprocessing.ngrams import BUCKET_COUNT, hash_ngrams, split_into_batches
from tune_titanic.preprocessing.target_encoding import LabeledRows, SupervisedEncoder
from tune_titanic.schema.categories import MAX_TEXT_CHARACTERS, Categories
from tune_titanic.utils.arrays import Floats, Labels, Rows

_MAX_NGRAMS = 60_000
_MAX_COEFFICIENTS = 1_500_000
_MIN_TEXTS = 3
"""An n-gram is used only if this many different training texts have it."""
_FIT_CHARACTERS, _MAX_FIT_CHARACTERS, _FIT_ROWS = 3_000_000, 24_000_000, 2000
"""The training sample has `_FIT_CHARACTERS`, or up to `_MAX_FIT_CHARACTERS` if needed to reach `_FIT_ROWS` rows."""
_MAX_CACHED_ENTRIES = 16_000_000
_LARGE_SCORE_COUNT = 10
_MAX_PRODUCTS = 12_000_000
"""With more than `_LARGE_SCORE_COUNT` scores, character n-grams are limited to this many entries times scores."""
_INNER_FOLD_COUNT = 4
_WORD_WEIGHT = 1.5
_RIDGE_PENALTY = 1.0
_ITERATIONS, _ITERATIONS_FOR_MANY_SCORES = 10, 5


@dataclass(frozen=True)
class TextEncoder(SupervisedEncoder):
    """Ridge regressions on TF-IDF, each fitted without one inner fold of the groups.

    A training row gets the scores of the regression that excluded it, and any other row the mean of all regressions.
    """

    scores: TextScores
    _cache: list[Any] = field(default_factory=list)
    """The last column and its matrix, which every fold needs."""

    @property
    def unfitted_feature(self) -> TextScores:
        return self.scores

    def fit(self, values: Any, labeled_rows: LabeledRows) -> TextScores:
        coefficients, _ = self._fit_coefficients(values, np.arange(len(labeled_rows.labels)), labeled_rows)
        return self.scores.replace_coefficients(coefficients.mean(axis=1))

    def encode_for_split(self, values: Any, rows: Rows, labeled_rows: LabeledRows, blocks: Rows | None) -> Floats:
        coefficients, folds = self._fit_coefficients(values, rows, labeled_rows)
        mean, matrix = coefficients.mean(axis=1), self._get_cached_matrix(values)
        scores = np.empty((len(values.codes), mean.shape[1]), np.float32)
        fold_of_row = np.full(len(values.codes), _INNER_FOLD_COUNT)
        fold_of_row[rows] = folds
        for fold, fold_coefficients in enumerate([*np.ascontiguousarray(coefficients.swapaxes(0, 1)), mean]):
            codes, inverse = np.unique(values.codes[fold_of_row == fold], return_inverse=True)
            if matrix is None:
                by_text = self.scores.compute_scores([values.categories[code] for code in codes], fold_coefficients)
            else:
                by_text = matrix[codes] @ fold_coefficients
            scores[fold_of_row == fold] = by_text[inverse]
        return np.column_stack([scores, self.scores.encode_lengths(values.categories)[values.codes]])

    def _get_cached_matrix(self, values: Categories) -> Any:
        """Return the matrix of all distinct texts, or None if it is too large to keep."""
        if not self._cache or self._cache[0] is not values:
            self._cache[:] = values, self._build_matrix(values.categories, _MAX_CACHED_ENTRIES)
        return self._cache[1]

    def _build_matrix(self, texts: list[str], max_entries: float = np.inf) -> Any:
        from scipy.sparse import vstack

        batches, entry_count = [], 0
        for batch in self.scores.iterate_matrices(texts):
            batches.append(batch)
            if (entry_count := entry_count + batch.nnz) > max_entries:
                return None
        return vstack(batches, format="csr")

    def _fit_coefficients(self, values: Categories, rows: Any, labeled_rows: LabeledRows) -> tuple[Floats, Any]:
        """Return the coefficients, [n-grams, inner folds, scores], and the inner fold of each of the `rows`."""
        folds, sample_rows = labeled_rows.assign_inner_folds(_INNER_FOLD_COUNT), _sample_rows(values[rows])
        codes, inverse = np.unique(values.codes[rows[sample_rows]], return_inverse=True)
        cached = self._get_cached_matrix(values)
        by_text = self._build_matrix([values.categories[code] for code in codes]) if cached is None else cached[codes]
        # The vocabulary comes from all rows. Without this mask, a validation text would help its own n-grams into the
        # model, which a new text cannot.
        by_text.data *= np.bincount(by_text.indices)[by_text.indices] >= _MIN_TEXTS
        labels, score_count = labeled_rows.labels[sample_rows], self.scores.width - 1
        fractions = labeled_rows.task.sum_targets_by_category(
            np.arange(len(sample_rows)), len(sample_rows), Labels.create_unweighted(labels.y)
        )[:, :score_count]
        coefficients = np.zeros((by_text.shape[1], _INNER_FOLD_COUNT, score_count), np.float32)
        weights = (folds[sample_rows, None] != np.arange(_INNER_FOLD_COUNT)) * labels.row_weights[:, None]
        # A sparse product costs about the same for one column as for several, so few scores share one solver.
        has_many_scores = score_count > _LARGE_SCORE_COUNT
        for batch in np.arange(_INNER_FOLD_COUNT).reshape(_INNER_FOLD_COUNT if has_many_scores else 1, -1):
            kept = np.flatnonzero(weights[:, batch].any(axis=1))
            if len(kept):
                targets, target_weights = _standardize_targets(fractions[kept], weights[kept][:, batch])
                iterations = _ITERATIONS_FOR_MANY_SCORES if has_many_scores else _ITERATIONS
                solution = _fit_ridge(by_text[inverse[kept]], targets, target_weights, iterations)
                coefficients[:, batch] = solution.reshape(len(solution), len(batch), -1)
        return coefficients, folds


def _standardize_targets(fractions: NDArray[np.floating], weights: NDArray[np.floating]) -> tuple[Floats, Floats]:
    """Turn `fractions` [rows, scores] and `weights` [rows, folds] into targets and weights [rows, folds * scores]."""
    targets, weights = fractions[:, None], weights[..., None]
    totals = weights.sum(axis=0).clip(1e-9)
    targets = targets - (weights * targets).sum(axis=0) / totals
    targets /= np.sqrt((weights * targets**2).sum(axis=0) / totals + 1e-3)
    weights = np.broadcast_to(weights, targets.shape)
    return targets.reshape(len(targets), -1).astype(np.float32), weights.reshape(len(targets), -1).astype(np.float32)


def create_text_features(name: str, values: Categories, labeled_rows: LabeledRows) -> list[TextEncoder]:
    """Return the unfitted text scores of a column: one for each class, or a single one for two classes or a number."""
    texts, half_length = values[_sample_rows(values)].list_present_categories(), MAX_TEXT_CHARACTERS // 2
    text_counts = np.zeros(BUCKET_COUNT, np.int64)
    for batch in split_into_batches(texts, half_length, half_length):
        np.add.at(text_counts, hash_ngrams(batch)[1], 1)
    score_count = labeled_rows.task.output_count if labeled_rows.task.output_count > 2 else 1
    buckets = _select_ngrams(text_counts, score_count)
    if not len(buckets):
        return []
    idf = (1 + np.log(len(texts) / text_counts[buckets])) * np.where(buckets < BUCKET_COUNT // 2, _WORD_WEIGHT, 1)
    unfitted_scores = TextScores(
        column=name,
        buckets=buckets.astype("<u4").tobytes(),
        idf=idf.astype("<f2").tobytes(),
        coefficients=bytes(2 * len(buckets) * score_count),
        median_log_length=float(np.median(np.log1p(list(map(len, texts))))),
        head_length=half_length,
        tail_length=half_length,
    )
    return [TextEncoder(unfitted_scores)]


def _select_ngrams(text_counts: NDArray[np.int64], score_count: int) -> NDArray[np.intp]:
    """Return the vocabulary's buckets in ascending order, given the number of texts that have each bucket."""
    buckets = np.flatnonzero(text_counts >= _MIN_TEXTS)
    buckets = buckets[np.argsort(-text_counts[buckets], kind="stable")]
    if score_count > _LARGE_SCORE_COUNT:
        # Words come first. The most frequent character n-grams cost the most time and carry the least information.
        words, character_ngrams = buckets[buckets < BUCKET_COUNT // 2], buckets[buckets >= BUCKET_COUNT // 2]
        entry_budget = _MAX_PRODUCTS / score_count - text_counts[words].sum()
        buckets = np.r_[words, character_ngrams[text_counts[character_ngrams][::-1].cumsum()[::-1] <= entry_budget]]
    return np.sort(buckets[: min(_MAX_NGRAMS, _MAX_COEFFICIENTS // score_count)])


def _sample_rows(values: Categories) -> Rows:
    sizes = np.array(list(map(len, values.categories))).clip(max=MAX_TEXT_CHARACTERS)[values.codes] + 1
    budget = max(_FIT_CHARACTERS, min(_FIT_ROWS * sizes.mean(), _MAX_FIT_CHARACTERS))
    shuffled = np.random.default_rng(0).permutation(len(sizes)).astype(np.int32)
    return np.sort(shuffled[: np.searchsorted(sizes[shuffled].cumsum(), budget) + 1])


def _fit_ridge(matrix: Any, targets: Floats, row_weights: Floats, iterations: int) -> Floats:
    """Fit one regression for each column of `targets` and `row_weights`, all at once by conjugate gradients."""
    residual = matrix.T @ (row_weights * targets)
    solution, direction, norm = np.zeros_like(residual), residual.copy(), np.einsum("ij,ij->j", residual, residual)
    for _ in range(iterations):
        product = matrix.T @ (row_weights * (matrix @ direction))
        product += _RIDGE_PENALTY * direction
        step = norm / np.maximum(np.einsum("ij,ij->j", direction, product), 1e-30)
        solution += step * direction
        product *= step
        residual -= product
        norm, previous_norm = np.einsum("ij,ij->j", residual, residual), norm
        direction *= norm / np.maximum(previous_norm, 1e-30)
        direction += residual
    return solution
