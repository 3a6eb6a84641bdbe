"""Encoding of a table with the inputs that hyperparameters enable or disable."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from tune_titanic.model_selection.splits import UNUSED_RANK, SplitPlan
from tune_titanic.preprocessing.encoded_columns import InputFamily
from tune_titanic.preprocessing.generation import FeatureGenerator
from tune_titanic.preprocessing.screening import is_wide, rank_columns
from tune_titanic.preprocessing.views import SplitViews, finalize_feature
from tune_titanic.utils.arrays import Floats


def encode_with_optional_inputs(
    views: SplitViews, plan: SplitPlan, families: Collection[InputFamily]
) -> tuple[SplitViews, Floats, SplitPlan]:
    """Encode `views` as `SplitViews.encode` does, with generated inputs of `families` and column ranks per split."""
    generator = FeatureGenerator(views.values, views.labeled_rows, families)
    selections = [
        generator.select_derived_columns(split.training) if split.is_served else {} for split in plan.splits_with_check
    ]
    derived, fitted, values = generator.fit(
        {name: family for selection in selections for name, family in selection.items()}
    )
    features = [*views.encoder.features, *(finalize_feature(feature, values, views.labeled_rows) for feature in fitted)]
    encoder = views.encoder.model_copy(update={"features": features, "derived": derived})
    views = replace(views, encoder=encoder, fitted=views.fitted + fitted, values=values)
    x, plan = views.encode(plan)

    known_ranking, is_wide_table = (
        encoder.recipe.columns_by_importance,
        is_wide(x.shape[1], len(encoder.table_schema.columns)),
    )
    if not (known_ranking or is_wide_table or fitted):
        return views, x, plan
    names = [feature.column for feature in features for _ in range(feature.width)]
    source_indices, splits = (
        np.unique([encoder.get_source_columns(name)[0] for name in names], return_inverse=True)[1],
        [],
    )
    for split, selection in zip(plan.splits_with_check, selections, strict=True):
        if is_wide_table:
            ranks = rank_columns(
                x[split.view], split.training, encoder.describe_columns(), source_indices, views.labeled_rows
            )
        else:
            ranks = np.array([(*known_ranking, name).index(name) for name in names], np.int32)
        ranks[[name in derived and name not in selection for name in names]] = UNUSED_RANK
        splits.append(split._replace(ranks=ranks))
    return views, x, plan.replace_splits(splits)
