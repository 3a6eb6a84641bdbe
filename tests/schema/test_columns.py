"""Inference of column kinds, excluded columns and class labels."""

import numpy as np
import pandas as pd
import pytest

from tests.helpers import make_customer_table, prepare_table
from tune_titanic import UserError
from tune_titanic.io.reader import read_table

RNG = np.random.default_rng(0)
BASE_TABLE = pd.DataFrame({"x": RNG.normal(size=200), "y": RNG.choice(["no", "yes"], 200)})


def get_column_kinds(result):
    return {column.name: column.kind for column in result.encoder.table_schema.columns}


def test_column_kinds_are_inferred_and_options_override_them():
    table = make_customer_table(300).assign(visits=RNG.integers(9, size=300), code=["007", "012", "100"] * 100)
    kinds = get_column_kinds(prepare_table(table, target="plan"))
    assert [kinds[name] for name in ("spend", "active", "visits", "joined")] == ["number", "number", "number", "date"]
    assert {kinds[name] for name in ("region", "shop", "code")} == {"category"}
    result = prepare_table(
        table, target="plan", categorical=("visits",), numeric=("code",), drop=("SHOP",), id=("spend",)
    )
    assert (
        get_column_kinds(result)["visits"],
        get_column_kinds(result)["code"],
        *result.encoder.table_schema.id_columns,
    ) == (
        "category",
        "number",
        "spend",
    )
    assert result.summary.excluded_columns["shop"] == "dropped on request"


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("number", RNG.permutation(200) + 1000, "an id"),
        ("OrderID", RNG.choice(10**9, 200), "an id"),
        ("Unnamed: 0", np.arange(200) * 97, "a row number"),
        ("note", [f"call number {index}" for index in range(200)], "names or short texts"),
        ("one", "a", "constant"),
        ("nothing", np.nan, "empty"),
        ("alive", BASE_TABLE.y.map({"no": 5, "yes": 2}), "a copy of the target"),
        ("outcome", BASE_TABLE.y.str.upper().where(BASE_TABLE.index > 9), "a copy of the target"),
        ("salary", np.sort(RNG.choice(10**6, 200, replace=False)), None),
        ("year", np.arange(1800, 2000), None),
        ("day", np.arange(200), None),
        ("elevation", np.random.default_rng(1).permutation(900)[:200], None),
        ("n", np.arange(200), "an id"),
        ("note", [f"call number {index}" if index > 9 else "none taken" for index in range(200)], None),
        ("index", RNG.normal(size=200), None),
        ("paid", RNG.integers(5, size=200), None),
        ("body", RNG.choice(["sedan", "wagon"], 200), None),
        ("strong", (BASE_TABLE.y == "yes") ^ (BASE_TABLE.index < 3), None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_uninformative_columns_are_excluded_with_a_reason(name, values, reason):
    excluded_columns = prepare_table(BASE_TABLE.assign(**{name: values}), target="y").summary.excluded_columns
    assert excluded_columns[name].startswith(reason) if reason else not excluded_columns


def test_dropped_id_is_still_copied_to_predictions():
    assert (
        prepare_table(make_customer_table(50), target="plan", drop=("customer_id",)).ids["customer_id"][0].as_py()
        == "C000000"
    )


def test_post_outcome_titanic_columns_are_excluded():
    table = BASE_TABLE.rename(columns={"y": "survived"}).assign(
        boat=RNG.integers(4, size=200), Body=RNG.integers(4, size=200)
    )
    assert set(prepare_table(table).summary.excluded_columns) == {"boat", "Body"}


@pytest.mark.parametrize(
    ("cells", "category_count"),
    [
        (["NA", "EU", "AS", ""], 4),
        (["NA", "North", "South", ""], 4),
        (["?", "North", "South", ""], 3),
        (["1", "1.0", "b", "b"], 2),
    ],
)
def test_categories_are_distinct_after_normalization(cells, category_count):
    encoder = prepare_table(BASE_TABLE.assign(c=cells * 50), target="y").encoder
    assert len(np.unique(encoder.encode(read_table(pd.DataFrame({"x": 0, "c": cells}))), axis=0)) == category_count


@pytest.mark.parametrize(
    ("cells", "classes", "skipped_count"),
    [
        (["01", "1", "", "?"], ["01", "1"], 100),
        (["10", "9", "9.0", "NA"], [9, 10], 50),
        (["NA", "EU", "AS", "EU"], ["AS", "EU", "NA"], 0),
        (["True", "False", " True ", "False"], [False, True], 0),
        (["None", "是", "none", "是"], ["None", "none", "是"], 0),
    ],
)
def test_class_labels_keep_their_spelling(cells, classes, skipped_count, tmp_path):
    BASE_TABLE.assign(y=cells * 50).to_csv(tmp_path / "t.csv", index=False)
    result = prepare_table(tmp_path / "t.csv", target="y")
    assert result.encoder.table_schema.target.to_numpy(slice(None)).tolist() == classes
    assert len(result.dataset.labels.y) == 200 - skipped_count
    assert result.summary.notes == ([f"Rows skipped for having no label: {skipped_count}."] if skipped_count else [])


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (BASE_TABLE, {"target": "Yy"}, "Did you mean 'y'"),
        (BASE_TABLE, {}, "`target`"),
        (BASE_TABLE.assign(y="a"), {"target": "y"}, "single class"),
        (
            BASE_TABLE.assign(y=[f"c{index % 101}" for index in range(200)]),
            {"target": "y"},
            "101 classes; the limit is 100",
        ),
        (BASE_TABLE[:6], {"target": "y"}, "at least 10"),
        (BASE_TABLE, {"target": "y", "drop": ("x",)}, "no column to learn from"),
        (BASE_TABLE, {"target": "y", "drop": ("y",)}, "`drop` names the target"),
        (BASE_TABLE.assign(g=1), {"target": "y", "group": "g"}, "no validation group remains"),
    ],
)
def test_invalid_table_or_options_raise_user_error(table, options, message):
    with pytest.raises(UserError, match=message):
        prepare_table(table, **options)


def test_padded_codes_match_after_conversion_to_float():
    encoder = prepare_table(BASE_TABLE.assign(c=["007", "012"] * 100), target="y").encoder
    typed, converted = (
        encoder.encode(read_table(pd.DataFrame({"x": 0, "c": cells}))) for cells in (["007", "012"], [7.0, 12.0])
    )
    np.testing.assert_array_equal(typed, converted)


def test_only_numbers_with_value_specific_effects_get_target_encoding():
    rng = np.random.default_rng(1)
    price, age = rng.integers(40, size=(2, 4000))
    table = pd.DataFrame({"price": price, "age": age, "y": rng.random(4000) < 0.1 + 0.4 * (price % 3 == 0) + age / 100})
    features = prepare_table(table, target="y").encoder.features
    assert [feature.column for feature in features if feature.role == "value_rate"] == ["price"]
