"""Per-split encodings of the table, which exclude the information that a split must not use."""

from dataclasses import dataclass

import numpy as np

from tune_titanic.model_selection.splits import Split, SplitPlan
from tune_titanic.preprocessing.encoder import Encoder
from tune_titanic.preprocessing.features import Feature, OrdinalFeature
from tune_titanic.preprocessing.fitting import FittedFeature
from tune_titanic.preprocessing.target_encoding import LabeledRows, SupervisedEncoder
from tune_titanic.schema.schema import ColumnValues
from tune_titanic.utils.arrays import Floats, Rows


def finalize_feature(fitted: FittedFeature, values: ColumnValues, labeled_rows: LabeledRows) -> Feature:
    if isinstance(fitted, SupervisedEncoder):
        return fitted.fit(values[fitted.unfitted_feature.column], labeled_rows)
    return fitted


@dataclass(frozen=True)
class SplitViews:
    """Encodes the table once for each split that needs its own view.

    A fold uses the same encoder as new rows, but refits the supervised features. A forward window or temporal check
    refits all features on its training rows.
    """

    encoder: Encoder
    fitted: list[FittedFeature]
    values: ColumnValues
    labeled_rows: LabeledRows
    blocks: Rows | None
    """Each row's time block index, if any split is time-ordered."""

    def encode(self, plan: SplitPlan) -> tuple[Floats, SplitPlan]:
        """Return the encoded table, [views, rows, columns], and `plan` with each split's view index."""
        splits = plan.splits_with_check
        uses_labels = any(isinstance(feature, SupervisedEncoder) for feature in self.fitted)
        shared_view_split_count = 0 if uses_labels else sum(split.purpose == "fold" for split in splits)
        splits = [
            split._replace(view=max(0, index - max(0, shared_view_split_count - 1)))
            for index, split in enumerate(splits)
        ]
        x = self.encoder.encode_values(self.values, len(self.labeled_rows.labels))[None]
        if splits and splits[-1].view:
            x = x.repeat(splits[-1].view + 1, axis=0)
        for split in splits[shared_view_split_count:]:
            self._encode_split_view(x[split.view], split)
        return x, plan.replace_splits(splits)

    def _encode_split_view(self, view: Floats, split: Split) -> None:
        rows, labeled_rows = split.training, self.labeled_rows[split.training]
        refitted = None if split.is_served else self._refit_features(rows, labeled_rows)
        for fitted, span in zip(self.fitted, self.encoder.get_feature_slices(), strict=True):
            split_feature = fitted if refitted is None else refitted.get(_get_feature_key(fitted))
            if isinstance(split_feature, SupervisedEncoder):
                blocks = None if split.purpose == "fold" or self.blocks is None else self.blocks[rows]
                view[:, span] = split_feature.encode_for_split(
                    self.values[split_feature.unfitted_feature.column], rows, labeled_rows, blocks
                )
            elif isinstance(fitted, OrdinalFeature) and split_feature is not fitted:
                view[:, span.start] = len(fitted.keys)
                if isinstance(split_feature, OrdinalFeature):
                    codes = split_feature.find_key_indices(self.values[split_feature.column])
                    np.copyto(view[:, span.start], codes, where=codes < min(len(split_feature.keys), len(fitted.keys)))
            elif split_feature is not fitted:
                view[:, span] = (
                    0
                    if split_feature is None
                    else split_feature.encode(self.values[split_feature.column]).reshape(len(view), -1)
                )

    def _refit_features(self, rows: Rows, labeled_rows: LabeledRows) -> dict[tuple[str, str], FittedFeature]:
        """Fit the features on `rows` only. Generated inputs are omitted, so the split reads them as zeros."""
        training_values = {
            name: column[rows] for name, column in self.values.items() if name not in self.encoder.derived
        }
        return {
            _get_feature_key(feature): feature
            for feature in self.encoder.recipe.fit_features(training_values, labeled_rows)
        }


def _get_feature_key(fitted: FittedFeature) -> tuple[str, str]:
    """Return the key that matches `fitted` with the same feature fitted on other rows."""
    if isinstance(fitted, SupervisedEncoder):
        return fitted.unfitted_feature.column, type(fitted).__name__
    return fitted.column, fitted.role if isinstance(fitted, OrdinalFeature) else fitted.kind
