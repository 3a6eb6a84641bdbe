"""N-gram hashing, detection of text columns, and text scores."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import make_review_table, prepare_table
from tune_titanic.io.reader import read_table
from tune_titanic.preprocessing import text
from tune_titanic.preprocessing.encoder import Encoder
from tune_titanic.preprocessing.features import TextScores
from tune_titanic.preprocessing.ngrams import hash_ngrams
from tune_titanic.preprocessing.target_encoding import LabeledRows
from tune_titanic.schema.categories import MAX_TEXT_CHARACTERS, Texts
from tune_titanic.schema.inference import infer_column
from tune_titanic.tasks.classification import Classification
from tune_titanic.utils.arrays import Labels


def compute_bucket_sets(texts):
    rows, buckets = hash_ngrams(texts)
    return [set(buckets[rows == index]) for index in range(len(texts))]


@given(st.lists(st.text(max_size=30), max_size=5))
def test_ngrams_are_independent_of_other_texts_in_batch(texts):
    assert compute_bucket_sets(texts) == [compute_bucket_sets([sample])[0] for sample in texts]


def test_ngrams_ignore_case_and_whitespace_but_not_word_order():
    first, same, swapped, other = compute_bucket_sets(
        ["not very good", " NOT  very\nGood", "very good not", "quick fix"]
    )
    assert first == same != swapped
    assert len(first & swapped) > len(first) / 2
    assert not first & other


@pytest.mark.parametrize(
    ("name", "cells", "options", "kind"),
    [
        ("review", make_review_table(300).review, {}, "text"),
        ("评论", [f"这家餐厅的第{index}道菜非常好吃下次再来" for index in range(300)], {}, "text"),
        ("answer", ["neither agree nor disagree", "agree with all of it"] * 150, {}, "category"),
        ("Name", [f"Smith, Mr. John Number {index}" for index in range(300)], {}, None),
        ("Name", [f"Smith, Mr. John Number {index}" for index in range(300)], {"text": ("name",)}, "text"),
        ("subject", make_review_table(300).review, {}, "text"),
        ("name", make_review_table(300).review, {}, "text"),
        ("address_complaint", make_review_table(300).review, {}, "text"),
        ("name", [f"{('red', 'blue', 'green')[index % 3]} shirt X{index}" for index in range(300)], {}, "text"),
        ("page", [f"example.org?{('login', 'news')[index % 2]}={index}" for index in range(300)], {}, "text"),
        ("full_name", [f"{('Ann', 'Bob', 'Eve')[index % 3]} Roe{index}" for index in range(300)], {}, None),
        ("token", [np.random.default_rng(index).bytes(16).hex("-", 2) for index in range(300)], {}, None),
        ("review", make_review_table(300).review, {"categorical": ("review",)}, "category"),
    ],
)
def test_text_columns_are_detected(name, cells, options, kind):
    table = make_review_table(300).drop(columns="review").assign(**{name: cells})
    columns = prepare_table(table, target="stars", **options).encoder.table_schema.columns
    assert {column.name: column.kind for column in columns}.get(name) == kind


@pytest.mark.parametrize("fit_size", [10**7, 20_000], ids=["complete", "sampled"])
@pytest.mark.parametrize("numeric", [False, True])
def test_score_correlation_is_equal_on_training_and_new_rows(numeric, fit_size, monkeypatch):
    monkeypatch.setattr(text, "_MAX_FIT_CHARACTERS", fit_size)
    monkeypatch.setattr(text, "_FIT_CHARACTERS", fit_size)
    monkeypatch.setattr(text, "_MAX_CACHED_ENTRIES", fit_size)
    table, new_rows = (
        make_review_table(1200, seed).assign(stars=lambda frame: frame.stars if numeric else frame.stars > 3)
        for seed in (0, 1)
    )
    prepared = prepare_table(table.drop(columns="price"), target="stars")
    encoder, split = Encoder.model_validate_json(prepared.encoder.model_dump_json()), prepared.dataset.plan.fixed[0]
    scores = prepared.dataset.x[split.view, :, 0]
    new_correlation = abs(np.corrcoef(encoder.encode(read_table(new_rows))[:, 0], new_rows.stars)[0, 1])
    training_correlation = abs(np.corrcoef(scores[split.training], table.stars[split.training])[0, 1])
    assert new_correlation > 0.5
    assert training_correlation == pytest.approx(new_correlation, abs=0.08)
    assert "delicious" not in prepared.encoder.model_dump_json()


def test_label_does_not_leak_into_scores_of_own_group():
    table = make_review_table(400).assign(stars=np.random.default_rng(0).integers(2, size=400))
    dataset = prepare_table(pd.concat([table] * 2), target="stars", drop=("price",)).dataset
    for split in dataset.plan.fixed:
        assert abs(np.corrcoef(dataset.x[split.view, :, 0], dataset.labels.y)[0, 1]) < 0.2


def make_long_texts(row_count, seed):
    rng = np.random.default_rng(seed)
    labels, filler = rng.integers(2, size=row_count), [f"filler{index}" for index in range(60)]
    texts = [" ".join([*rng.choice(filler, 400), ("claim rejected", "claim approved")[label]]) for label in labels]
    return pd.DataFrame({"letter": texts, "y": labels})


def test_tail_of_long_text_is_read_except_by_legacy_models():
    encoder, new_rows = prepare_table(make_long_texts(200, 0), target="y").encoder, make_long_texts(50, 1)
    assert ((encoder.encode(read_table(new_rows))[:, 0] < 0) == new_rows.y).all()
    legacy_feature = TextScores(**encoder.features[0].model_dump(exclude={"head_length", "tail_length"}))
    full_scores, truncated_scores = (
        legacy_feature.encode(encoder.read_values(read_table({"letter": texts}))["letter"])
        for texts in (new_rows.letter, new_rows.letter.str[:2000])
    )
    np.testing.assert_allclose(full_scores[:, 0], truncated_scores[:, 0], atol=1e-6)


def test_text_over_limit_keeps_head_and_tail_and_adds_note():
    filler = "filler1 " * (MAX_TEXT_CHARACTERS // 7)
    texts = [
        f"{filler}claim approved",
        f"claim approved {filler}",
        f"{filler}claim rejected",
        f"claim rejected {filler}",
    ]
    scores = prepare_table(make_long_texts(200, 0), target="y").encoder.encode(read_table({"letter": texts}))[:, 0]
    assert np.sign(scores).tolist() == [-1, -1, 1, 1]
    (note,) = infer_column("letter", pa.array(texts), None, (), (), ["letter"]).notes
    assert "4 texts are so long that only their first and last 250,000 characters" in note


@pytest.mark.parametrize("class_count", [40, 100])
def test_every_class_gets_a_text_score(class_count):
    rng = np.random.default_rng(0)
    vocabulary = np.array(["".join(rng.choice(list("abcdefghijklmnop"), 5)) for _ in range(class_count * 5)])
    labels = np.arange(class_count * 20) % class_count
    words = np.c_[labels[:, None] * 5 + rng.integers(5, size=(len(labels), 4)), rng.integers(50, size=len(labels))]
    table = pd.DataFrame(
        {"message": list(map(" ".join, vocabulary[words])), "y": [f"t{index:02d}" for index in labels]}
    )
    dataset = prepare_table(table, target="y").dataset
    split = dataset.plan.fixed[0]
    assert (dataset.x[split.view, :, :class_count].argmax(axis=1) != labels).mean() < 0.03


def test_validation_text_does_not_add_ngrams_to_vocabulary():
    texts = Texts(
        ["zebra", "zebra!", "zebra?", *(f"horse{'!' * index}" for index in range(9))], np.arange(12, dtype=np.int32)
    )
    labeled_rows = LabeledRows(
        Classification(class_count=2), Labels.create_unweighted((texts.codes < 3).astype(np.int32)), texts.codes
    )
    (fitted,) = text.create_text_features("c", texts, labeled_rows)
    assert fitted.encode_for_split(texts, texts.codes[1:], labeled_rows[1:], None)[0, 0] == 0
