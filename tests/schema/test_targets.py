"""Task inference, target parsing, the positive class and row weights."""

import numpy as np
import pandas as pd
import pytest

from tests.helpers import prepare_table
from tune_titanic import UserError
from tune_titanic.io.reader import read_table
from tune_titanic.schema.labels import infer_target
from tune_titanic.schema.options import ColumnOptions

RNG = np.random.default_rng(0)
BASE_TABLE = pd.DataFrame({"x": RNG.normal(size=300), "y": RNG.choice(["churned", "stayed"], 300, p=[0.2, 0.8])})
PRICES = RNG.lognormal(8, 1, 300).round(2)


@pytest.mark.parametrize(
    ("y", "options", "task", "expects_note"),
    [
        (PRICES, {}, "regression", False),
        (np.arange(300) * 7, {}, "regression", False),
        (np.arange(300) % 25, {}, "regression", False),
        (np.arange(300) % 25, {"metric": "log_loss"}, "classification", True),
        (np.arange(300) % 5 + 1, {}, "classification", True),
        (np.arange(300) % 10, {}, "classification", True),
        (np.arange(300) % 100, {"task": "classification"}, "classification", False),
        ([f"{index % 25:03d}" for index in range(300)], {}, "classification", True),
        (pd.Categorical(np.arange(300) % 25), {}, "classification", True),
        (np.arange(300) % 25, {"task": "classification"}, "classification", False),
        (np.arange(300) % 25, {"task": "regression"}, "regression", False),
        (np.arange(300) % 3, {}, "classification", False),
        (np.arange(300) % 4 / 2, {}, "classification", False),
    ],
)
def test_task_is_inferred_from_target_and_options(y, options, task, expects_note):
    result = prepare_table(BASE_TABLE.assign(y=y).sample(frac=1, random_state=0), target="y", **options)
    assert result.dataset.task.name == task
    assert any("`task='regression'`" in note for note in result.summary.notes) == expects_note


@pytest.mark.parametrize(
    "format_csv",
    [
        lambda table: table.to_csv(index=False, sep=";", decimal=","),
        lambda table: table.assign(y=table.y.map("${:,.2f}".format, na_action="ignore")).to_csv(index=False),
        lambda table: table.to_csv(index=False, na_rep="NA"),
    ],
)
def test_numeric_target_parses_in_common_formats(format_csv, tmp_path):
    (tmp_path / "t.csv").write_text(format_csv(BASE_TABLE.assign(y=np.where(BASE_TABLE.index == 5, np.nan, PRICES))))
    np.testing.assert_array_equal(prepare_table(tmp_path / "t.csv", target="y").dataset.labels.y, np.delete(PRICES, 5))


@pytest.mark.parametrize("marker", [".", "..", "-", "--", "\u2014"])
def test_punctuation_in_numeric_target_is_a_missing_label(marker, tmp_path):
    BASE_TABLE.assign(y=replace_cell(PRICES, marker)).to_csv(tmp_path / "t.csv", index=False)
    result = prepare_table(tmp_path / "t.csv", target="y")
    np.testing.assert_array_equal(result.dataset.labels.y, np.delete(PRICES, 7))
    assert result.summary.notes == ["Rows skipped for having no label: 1."]


def test_missing_markers_do_not_change_the_inferred_task():
    assert infer_target_kind(BASE_TABLE.assign(y=np.resize([*(np.arange(11) / 2), ".", "-", "--"], 300))) == "quantity"


def test_punctuation_in_categorical_target_is_a_class():
    target = prepare_table(BASE_TABLE.assign(y=["+", "-"] * 150), target="y").encoder.table_schema.target
    assert target.classes == ["+", "-"]


@pytest.mark.parametrize(("template", "unit"), [("{} kW", "kW"), ("{}kW", "kW"), ("USD {}", "USD"), ("${}", "$")])
def test_numeric_target_with_one_unit_is_parsed_in_every_table(template, unit):
    result = prepare_table(BASE_TABLE.assign(y=replace_cell(list(map(template.format, PRICES)), "-")), target="y")
    np.testing.assert_array_equal(result.dataset.labels.y, np.delete(PRICES, 7))
    target = result.encoder.table_schema.target
    assert target.unit == unit
    new_table = read_table(pd.DataFrame({"y": [template.format(74.5), "80"]}))
    assert target.extract_labels(new_table, None).tolist() == [74.5, 80]
    with pytest.raises(UserError, match=r"not numbers in .*'100 hp'"):
        target.extract_labels(read_table(pd.DataFrame({"y": ["100 hp"]})), None)


def test_few_distinct_numbers_with_a_unit_are_classes():
    target = prepare_table(
        BASE_TABLE.assign(y=["36 months", "60 months"] * 150), target="y"
    ).encoder.table_schema.target
    assert target.classes == ["36 months", "60 months"]


def test_copy_of_numeric_target_is_excluded():
    result = prepare_table(BASE_TABLE.assign(y=PRICES, paid=PRICES, near=PRICES + BASE_TABLE.x), target="y")
    assert result.summary.excluded_columns == {"paid": "a copy of the target"}


def test_positive_class_is_the_given_label_or_the_rarer_one():
    targets = (
        prepare_table(BASE_TABLE, target="y", positive=label).encoder.table_schema.target for label in (None, "stayed")
    )
    assert [target.classes[target.positive] for target in targets] == ["churned", "stayed"]
    assert (
        prepare_table(
            BASE_TABLE.assign(y=BASE_TABLE.x > 0), target="y", positive="false"
        ).encoder.table_schema.target.positive
        == 0
    )


def test_row_weights_are_normalized_and_zero_weight_rows_are_dropped():
    result = prepare_table(BASE_TABLE.assign(w=[0, 1, 3] * 100), target="y", row_weights="w")
    assert result.dataset.labels.row_weights.tolist() == pytest.approx([0.5, 1.5] * 100)
    assert [column.name for column in result.encoder.table_schema.columns] == ["x"]


def test_rmsle_requires_a_non_negative_target_in_both_tables():
    prices, negative_prices = BASE_TABLE.assign(y=PRICES), BASE_TABLE.assign(y=PRICES - 900)
    for tables in ((negative_prices,), (prices, negative_prices)):
        with pytest.raises(UserError, match="`metric='rmsle'`"):
            prepare_table(*tables, target="y", metric="rmsle")


def replace_cell(values, cell):
    return pd.Series(values, dtype=object).mask(BASE_TABLE.index == 7, cell)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"y": replace_cell(PRICES, "ask us")}, {}, "not numbers: 'ask us'"),
        ({"y": replace_cell(PRICES, "unknown")}, {}, "not numbers: 'unknown'"),
        ({"y": replace_cell(PRICES, np.inf)}, {}, "not numbers: 'inf'"),
        ({}, {"task": "regression"}, "not numbers: '(stayed|churned)'"),
        ({"y": 2.5}, {"task": "regression"}, "constant"),
        ({"y": 2.5}, {}, "constant"),
        ({"y": PRICES}, {"task": "classification"}, "continuous"),
        ({"y": PRICES}, {"positive": "1"}, "`positive` is for two classes"),
        ({"y": BASE_TABLE.index % 3}, {"positive": "1"}, "`positive` needs two classes"),
        ({}, {"positive": "churn"}, "Did you mean 'churned'"),
        ({"w": replace_cell(np.ones(300), -2)}, {"row_weights": "w"}, "negative weight, -2"),
        ({"w": replace_cell(np.ones(300), None)}, {"row_weights": "w"}, "has 1 missing"),
        ({"w": replace_cell(np.ones(300), "heavy")}, {"row_weights": "w"}, "not numbers: 'heavy'"),
        ({"w": 0}, {"row_weights": "w"}, "Every weight"),
        ({}, {"row_weights": "y"}, "`row_weights` names the target"),
        ({}, {"order": "y"}, "`order` names the target"),
    ],
)
def test_invalid_target_or_weights_raise_user_error(columns, options, message):
    with pytest.raises(UserError, match=message):
        prepare_table(BASE_TABLE.assign(**columns), target="y", **options)


def infer_target_kind(table, name="y"):
    return infer_target(read_table(table.rename(columns={"y": name})), name, ColumnOptions(), ".")[0].kind


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("noise", [0, 0.3, 3])
@pytest.mark.parametrize(
    "to_integers",
    [
        lambda z, rng: (15 + 7 * z).round(),
        lambda z, rng: (18 + pd.Series(z).rank(pct=True) * 12).round(),
        lambda z, rng: rng.poisson(np.exp(1.5 + 0.6 * z)),
        lambda z, rng: (10 + 3 * z).round().clip(1) * 50 - 1,
        lambda z, rng: (4 * z**2).round(),
    ],
    ids=["temperature", "uniform age", "count", "price", "not monotonic"],
)
def test_integer_quantities_are_a_regression(to_integers, noise, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(900, 4))).assign(shop=rng.choice(list("abcdef"), 900))
    table["y"] = to_integers((table[0] + noise * rng.normal(size=900)) / np.hypot(1, noise), rng)
    assert infer_target_kind(table) == "quantity"


def test_an_integer_attribute_of_repeated_subjects_is_a_regression():
    rng = np.random.default_rng(0)
    subjects = pd.DataFrame({"y": rng.integers(20, 60, 150), "patient": [f"p{index}" for index in range(150)]})
    table = pd.concat([subjects] * 8)
    assert infer_target_kind(table.assign(x=table.y + rng.normal(0, 8, len(table)))) == "quantity"


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("codes", [np.arange(40), np.arange(1, 13), np.arange(15) * 100 + np.arange(15) % 7], ids=len)
@pytest.mark.parametrize("inputs", ["numbers", "category", "text"])
def test_integer_class_codes_are_classes(inputs, codes, seed):
    rng = np.random.default_rng(seed)
    labels = np.sort(rng.integers(len(codes), size=1200))
    columns = {
        "numbers": rng.normal(size=(len(codes), 6))[labels] + rng.normal(size=(1200, 6)),
        "category": [f"item {label}x{rng.integers(5)}" for label in labels],
        "text": [
            f"the w{label}x{rng.integers(8)} and w{label}x{rng.integers(8)} v{rng.integers(50)}" for label in labels
        ],
    }
    assert infer_target_kind(pd.DataFrame(columns[inputs]).assign(row=range(1200), y=codes[labels])) == "classes"


def test_target_name_decides_the_task_without_evidence_from_inputs():
    assert infer_target_kind(BASE_TABLE.assign(y=np.arange(300) % 25), "topic") == "classes"
    products = np.arange(300) % 15
    assert (
        infer_target_kind(pd.DataFrame({"item": [f"p{index}" for index in products], "y": products**2}), "UnitPrice")
        == "quantity"
    )
