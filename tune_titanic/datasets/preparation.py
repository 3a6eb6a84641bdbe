"""Encoding and splitting of the selected columns into the data that a search trains on."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from tune_titanic.datasets.dataset import Dataset
from tune_titanic.datasets.selection import ColumnSelection
from tune_titanic.datasets.summary import TableSummary, summarize_imputations
from tune_titanic.exceptions import UserError
from tune_titanic.io.table import Table
from tune_titanic.model_selection.custom_splits import CustomSplits, CustomSplitter
from tune_titanic.model_selection.splits import Split, SplitPlan
from tune_titanic.model_selection.splitter import Splitter
from tune_titanic.preprocessing.drift import encode_new_rows
from tune_titanic.preprocessing.encoded_columns import InputFamily
from tune_titanic.preprocessing.encoder import Encoder
from tune_titanic.preprocessing.ids import IdHashes, hash_table_ids
from tune_titanic.preprocessing.optional_inputs import encode_with_optional_inputs
from tune_titanic.preprocessing.target_encoding import LabeledRows, SupervisedEncoder
from tune_titanic.preprocessing.views import SplitViews, finalize_feature
from tune_titanic.schema.labels import ClassificationTarget
from tune_titanic.schema.options import Validation
from tune_titanic.schema.row_weights import drop_zero_weight_rows, extract_weighted_labels
from tune_titanic.utils.arrays import Labels, Rows

_MAX_BYTES_PER_VIEW = 200e6
_STRATUM_COUNT = 20


@dataclass(frozen=True)
class PreparedData:
    encoder: Encoder
    dataset: Dataset
    summary: TableSummary
    ids: pa.Table | None
    id_hashes: IdHashes
    duplicates: Rows


def prepare_dataset(
    selection: ColumnSelection,
    validation: Validation = Validation(),  # noqa: B008
    core_seconds: float = np.inf,
    seed: int = 0,
    families: Collection[InputFamily] = (),
    cv: CustomSplits | None = None,
) -> PreparedData:
    """Encode `selection` and split its rows. `families` are the kinds of input to generate.

    `cv`, a scikit-learn splitter or an iterable of (train, validation) index pairs, overrides `validation`.
    """
    custom = None
    if cv is not None:
        custom = CustomSplitter(
            selection.task, selection.labels.y, selection.groups, selection.order, selection.retained_mask
        ).create_plan(cv)
        selection = replace(selection, order=custom.order, suspected_order=None, notes=selection.notes + custom.notes)
    has_fixed_splits = custom is not None or validation.split != "random" or selection.order is not None
    views = _fit_views(selection, supervised=has_fixed_splits)
    view_bytes = 4 * len(selection.labels) * views.encoder.width
    needs_split_views = selection.order is not None or any(
        isinstance(feature, SupervisedEncoder) for feature in views.fitted
    )
    if needs_split_views and view_bytes > _MAX_BYTES_PER_VIEW:
        core_seconds = 0  # A budget of 0 selects the minimum number of splits.
    strata = selection.task.compute_strata(selection.labels.y, _STRATUM_COUNT)
    splitter = Splitter(strata, selection.groups, validation, core_seconds, seed)
    if custom:
        plan, description = custom.plan, custom.description
    elif selection.order:
        plan, description = splitter.create_time_ordered_plan(selection.order)
    else:
        plan, description = splitter.create_shuffled_plan(
            selection.suspected_order if validation.folds is None else None
        )
    if custom or selection.order:
        _check_validation_classes(
            selection, selection.labels[plan.get_predictable_rows()], f"The validation rows ({description})"
        )
    if not needs_split_views and view_bytes * len(plan.fixed) > _MAX_BYTES_PER_VIEW:
        # The target encoding of pairs would need a view for each split.
        families = [family for family in families if family != "pairs" or len(plan.fixed) == 1]
    views, x, plan = encode_with_optional_inputs(views, plan, () if plan.is_time_ordered else families)
    dataset = Dataset(x, views.encoder.describe_columns(), selection.labels, selection.task, plan)
    order = selection.suspected_order.name if plan.temporal_check and selection.suspected_order else None
    return PreparedData(
        views.encoder,
        dataset,
        _summarize_table(selection, views, description, order),
        selection.ids,
        selection.id_hashes,
        selection.duplicates,
    )


def prepare_with_holdout(
    selection: ColumnSelection, holdout: Table, row_weights: str | None, families: Collection[InputFamily] = ()
) -> PreparedData:
    """Encode `selection`, and append the rows of `holdout` as the only validation set.

    The encoder is not fitted on `holdout`. Its column `row_weights` is used if it has one.
    """
    views, schema, row_count = _fit_views(selection, supervised=True), selection.schema, len(selection.labels)
    if weight_column := row_weights and holdout.find_column(row_weights):
        drop_zero_weight_rows(holdout, weight_column, schema.decimal)
    holdout_labels = extract_weighted_labels(holdout, schema.target, weight_column or None, schema.decimal)
    if not selection.task.are_labels_valid(holdout_labels.y):
        raise UserError(
            f"{holdout.source} has a negative target, which `metric={selection.task.metric!r}` cannot score."
        )
    _check_validation_classes(selection, holdout_labels, f"The rows of {holdout.source}")
    rows = np.arange(row_count + len(holdout_labels), dtype=np.int32)
    views, x, plan = encode_with_optional_inputs(
        views, SplitPlan([Split(rows[:row_count], rows[:0])], selection.groups), families
    )
    dataset = Dataset(
        np.concatenate([x, encode_new_rows(views.encoder, holdout)[None]], axis=1),
        views.encoder.describe_columns(),
        Labels(
            np.r_[selection.labels.y, holdout_labels.y], np.r_[selection.labels.row_weights, holdout_labels.row_weights]
        ),
        selection.task,
        SplitPlan([plan.fixed[0]._replace(validation=rows[row_count:])], rows),
    )
    ids, holdout_ids = selection.ids, schema.read_ids(holdout)
    summary = _summarize_table(selection, views, f"the rows of {Path(holdout.source).name}", None)
    all_ids = pa.concat_tables([ids, holdout_ids], promote_options="default") if ids and holdout_ids else None
    id_hashes = np.hstack([selection.id_hashes, hash_table_ids(selection.repeating_ids, holdout)])
    return PreparedData(
        views.encoder, dataset, summary, all_ids, id_hashes, np.r_[selection.duplicates, rows[row_count:]]
    )


def _check_validation_classes(selection: ColumnSelection, labels: Labels, description: str) -> None:
    target = selection.schema.target
    if isinstance(target, ClassificationTarget) and not np.ptp(labels.y):
        raise UserError(
            f"{description} hold one class only, {target.classes[labels.y[0]]!r}, so they cannot score a model. "
            "Validate on rows that have two classes or more, or in shuffled folds."
        )


def _fit_views(selection: ColumnSelection, *, supervised: bool) -> SplitViews:
    recipe = selection.recipe.fit_statistics(selection.values)
    values = recipe.derive_columns(selection.values)
    labeled_rows = LabeledRows(selection.task, selection.labels, selection.groups)
    fitted = [
        feature
        for feature in recipe.fit_features(values, labeled_rows)
        if supervised or not isinstance(feature, SupervisedEncoder)
    ]
    if not fitted:
        raise UserError(f"{selection.source} has no column to learn from: no value occurs twice in any column.")
    features = [finalize_feature(feature, values, labeled_rows) for feature in fitted]
    order = selection.order or selection.suspected_order
    encoder = Encoder(
        table_schema=selection.schema, recipe=recipe, features=features, repeating_ids=selection.repeating_ids
    )
    return SplitViews(encoder, fitted, values, labeled_rows, order.assign_blocks() if order else None)


def _summarize_table(
    selection: ColumnSelection, views: SplitViews, validation: str, checked_order: str | None
) -> TableSummary:
    return TableSummary(
        source=selection.source,
        row_count=len(selection.labels),
        validation=validation,
        checked_order=checked_order,
        excluded_columns=selection.excluded_columns,
        notes=selection.notes,
        imputations=summarize_imputations(views.encoder, views.values),
    )
