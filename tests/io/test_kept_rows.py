"""Data rows that resemble totals, comments, footers or a truncated line are all kept."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tune_titanic.io.reader import read_table
from tune_titanic.io.request import FileOptions, TrainingTableInfo

LABELS = ["Average", "Total", "Sum", "Mean", "Below average", "Grand total", "Subtotal", "合计"]
TEXTS = ["#monday the build fails", "# of rooms", "// TODO fix", "Source: a friend", "Note:", "(no comment)", "Total"]
SEEDS = st.integers(0, 10_000)


def read_new_rows(path, frame):
    """Read `path` for a model whose inputs are the columns of `frame` other than `y`."""
    inputs = frame.drop(columns="y", errors="ignore")
    training_info = TrainingTableInfo(None, False, None, list(inputs.select_dtypes(exclude="number")), [])
    return read_table(path, expected_names=list(inputs), training_info=training_info)


def assert_all_rows_kept(frame, directory):
    frame.to_csv(path := directory / "t.csv", index=False)
    assert read_new_rows(path, frame).row_count == len(frame)
    assert read_table(path, expected_names=[frame.columns[-1]]).row_count == len(frame.dropna(how="all"))


def make_sentences(rng, count):
    return [" ".join(rng.choice(["the", "page", "fails", "when", "we", "save"], 6)) for _ in range(count)]


@settings(max_examples=200)
@given(
    SEEDS,
    st.sampled_from(LABELS),
    st.integers(10, 120),
    st.integers(1, 6),
    st.sampled_from([0, 0.1, 0.4]),
    st.integers(0, 1),
)
def test_likert_rows_with_a_category_named_like_a_total_are_kept(
    tmp_path, seed, label, row_count, column_count, fraction, position
):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.integers(1, 6, (row_count, column_count))).add_prefix("q")
    ratings = np.where(rng.random(row_count) < fraction, label, rng.choice(["Poor", "Good"], row_count)).astype(object)
    ratings[rng.choice([0, 2, row_count - 1])] = label
    frame.insert(position, "rating", ratings)
    assert_all_rows_kept(frame, tmp_path)


def test_last_row_equal_to_the_integer_means_is_kept(tmp_path):
    frame = pd.DataFrame(
        {"rating": ["Poor", "Good"] * 10 + ["Average"], "q": [1, 5] * 10 + [3], "r": [4, 2] * 10 + [3]}
    )
    assert_all_rows_kept(frame, tmp_path)


@pytest.mark.parametrize("groups", [["Female", "Male"], ["0-17", "18-99"]])
def test_total_category_that_sums_other_categories_is_kept(groups, tmp_path):
    counts = np.random.default_rng(0).integers(100, 200, (12, 2, 2))
    counts = np.concatenate([counts, counts.sum(1, keepdims=True)], 1).reshape(-1, 2)
    frame = pd.DataFrame({"group": [*groups, "Total"] * 12, "births": counts[:, 0], "deaths": counts[:, 1]})
    assert_all_rows_kept(frame, tmp_path)


@pytest.mark.parametrize("label", ["Total", "Average"])
def test_total_label_among_numeric_categories_is_kept(label, tmp_path):
    frame = pd.DataFrame({"age": [*map(str, range(11)), label] * 4, "rate": np.arange(48) % 7 + 0.5})
    assert_all_rows_kept(frame, tmp_path)


def test_a_doubling_series_has_no_total(tmp_path):
    assert_all_rows_kept(pd.DataFrame({"a": 2 ** np.arange(20), "b": 3 * 2 ** np.arange(20)}), tmp_path)


@settings(max_examples=200)
@given(
    SEEDS, st.sampled_from(TEXTS), st.integers(1, 40), st.sets(st.sampled_from(["user", "stars", "y"])), st.booleans()
)
def test_texts_that_resemble_comments_or_footers_are_kept(tmp_path, seed, text, row_count, names, has_only_text):
    rng = np.random.default_rng(seed)
    other_columns = {
        "user": ["".join(rng.choice(list("abcdefgh"), 7)) for _ in range(row_count)],
        "stars": rng.integers(1, 6, row_count),
        "y": rng.choice(["yes", "no"], row_count),
    }
    frame = pd.DataFrame(
        {"text": make_sentences(rng, row_count)} | {name: other_columns[name] for name in sorted(names)}
    )
    for index in rng.choice([0, row_count // 2, row_count - 1], rng.integers(1, 3)):
        frame.loc[index, "text"] = text
        if has_only_text and names:
            frame.loc[index, sorted(names)] = None
    assert_all_rows_kept(frame, tmp_path)


@pytest.mark.parametrize("text", TEXTS)
def test_short_texts_beside_a_unique_name_are_kept(text, tmp_path):
    frame = pd.DataFrame(
        {"tag": ["red", "dark blue"] * 10 + [text], "user": [f"user{letter}" for letter in "abcdefghijklmnopqrstu"]}
    )
    assert_all_rows_kept(frame, tmp_path)


def test_headerless_first_row_with_a_hash_prefix_is_kept(tmp_path):
    texts = ["#monday we fail", *make_sentences(np.random.default_rng(0), 19)]
    pd.DataFrame({"text": texts, "y": [0, 1] * 10}).to_csv(tmp_path / "t.csv", index=False, header=False)
    assert read_table(tmp_path / "t.csv", FileOptions(no_header=True)).columns["column1"].to_pylist() == texts


@pytest.mark.parametrize("values", [["refused", 1, 2], [1, None, None], ["# a b", "Total", "Source: c"]])
def test_every_row_of_a_single_column_file_is_kept(values, tmp_path):
    assert_all_rows_kept(pd.DataFrame({"x": values}), tmp_path)


def test_first_prediction_row_with_a_word_in_a_numeric_column_is_kept(tmp_path):
    (tmp_path / "t.csv").write_text("x,plan\nrefused,gold\n1,basic\n2,basic\n3,basic\n")
    assert read_new_rows(tmp_path / "t.csv", pd.DataFrame({"x": [1], "plan": ["a"]})).row_count == 4


def test_a_comment_line_under_a_first_column_of_names_is_skipped(tmp_path):
    (tmp_path / "t.csv").write_text("name,x\nAnn Lee,1\n# checked by Bob\nCy,2\n")
    assert read_table(tmp_path / "t.csv").columns["name"].to_pylist() == ["Ann Lee", "Cy"]


@pytest.mark.parametrize(
    ("last_line", "expected"),
    [("7,ye", None), ('7,"ye', None), ("7,yes", "yes"), ("7,ye\n", "ye"), ("7,maybe", "maybe"), ("7,no", "no")],
)
def test_a_truncated_label_is_missing(last_line, expected, tmp_path):
    (tmp_path / "t.csv").write_text("x,y\n" + "1,yes\n2,no\n3,none\n" * 10 + last_line)
    table = read_table(tmp_path / "t.csv")
    assert (table.row_count, table.columns["y"][-1].as_py()) == (31, expected)
    assert ["truncated" in note for note in table.notes] == [True] * (expected is None)


def test_a_number_that_ends_the_only_short_row_is_missing(tmp_path):
    (tmp_path / "t.csv").write_text("x,y,z\n" + "".join(f"{n},{n}500.5,a\n" for n in range(1, 20)) + "20,20")
    assert read_table(tmp_path / "t.csv").columns["y"][-2:].to_pylist() == ["19500.5", None]


def test_cell_truncated_inside_a_multibyte_character_is_missing(tmp_path):
    (tmp_path / "t.csv").write_bytes(("x,y\n" + "1,是的\n2,不是\n" * 10).encode()[:-2])
    assert read_table(tmp_path / "t.csv").columns["y"][-2:].to_pylist() == ["是的", None]


def test_an_input_of_new_rows_that_may_be_truncated_keeps_its_value(tmp_path):
    (tmp_path / "t.csv").write_text("x,plan\n" + "1,basic plus\n" * 10 + "2,basic")
    table = read_new_rows(tmp_path / "t.csv", pd.DataFrame({"x": [1], "plan": ["a"]}))
    assert (table.row_count, table.columns["plan"][-1].as_py()) == (11, "basic")
    assert "may be truncated" in table.notes[0]
