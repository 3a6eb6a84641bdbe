"""The warning about target leakage."""

import numpy as np
import pandas as pd
import pytest

from tests.helpers import make_customer_table, make_house_table, prepare_table
from tune_titanic import DataWarning

RNG = np.random.default_rng(0)
BOUGHT, AMOUNT = RNG.random(600) < 0.3, RNG.lognormal(3, 1, 600)


@pytest.mark.parametrize(
    ("y", "column"),
    [
        (BOUGHT, BOUGHT * AMOUNT),
        (BOUGHT, np.where(BOUGHT, AMOUNT, np.nan)),
        (BOUGHT, np.where(BOUGHT, RNG.choice(["card", "cash"], 600), "none")),
        (np.log(AMOUNT), np.log(AMOUNT) * 1.19),
    ],
)
def test_leaking_column_is_reported_and_kept(y, column):
    with pytest.warns(DataWarning, match="'paid' alone"):
        result = prepare_table(pd.DataFrame({"x": np.sin(np.arange(600)), "paid": column, "y": y}), target="y")
    assert "paid" in {feature.column for feature in result.encoder.features}


@pytest.mark.parametrize(("table", "target"), [(make_customer_table(600), "plan"), (make_house_table(600), "price")])
def test_predictive_columns_without_leakage_give_no_warning(table, target):
    assert not prepare_table(table, target=target).summary.notes
