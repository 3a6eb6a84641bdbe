"""Every export matches `predict_proba` for any spelling of the input cells."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tune_titanic

CATEGORIES = {
    "zip": [f"{number * 37:05d}" for number in range(60)],
    "region": ["NA", "EU", "AS"],
    "town": ["Zürich", "São Paulo", "bath", "Bath", None],
    "member": ["yes", "no", "maybe"],
}
ALTERNATIVE_SPELLINGS = {
    "zip": ["37", "37.0", "0", "2183", "2183.0", "99999", "", "nan"],
    "region": ["eu", "Eu", "na", "N/A", "", "Mars"],
    "town": ["ZÜRICH", "Zu\u0308rich", "são paulo", "BATH", "NA", "?", "", "Paris"],
    "member": ["YES", "True", "false", "1", "0.0", "Maybe"],
}
IRREGULAR_CELLS = {
    "zip": st.sampled_from([37, 74.0, " 00111 ", "0037", None, np.nan]),
    "region": st.sampled_from([" EU", "\uff25\uff35", None, 3]),
    "town": st.sampled_from(["bAtH", "Zürich\xa0", None]),
    "member": st.sampled_from([True, False, 1, None]),
}
ROWS = st.fixed_dictionaries(
    {
        name: st.sampled_from(CATEGORIES[name] + ALTERNATIVE_SPELLINGS[name]) | IRREGULAR_CELLS[name]
        for name in CATEGORIES
    }
    | {
        "spend": st.floats() | st.sampled_from(["$1,200.50", "12%", "-", None]),
        "joined": st.sampled_from(["2021-03-04", "4 Mar 2021", "2021-03-04T10:00Z", "25/12/2020", "?", None]),
        "at": st.sampled_from(["09:30", "9:30 pm", "23:59:59", None]),
    }
)


@pytest.fixture(scope="module")
def exports(tmp_path_factory, quick_space):
    directory, rng = tmp_path_factory.mktemp("messy"), np.random.default_rng(0)
    table = pd.DataFrame(
        {name: rng.choice(np.array(categories, object), 900) for name, categories in CATEGORIES.items()}
    )
    timestamps = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(10**6, size=900), "min")
    table = table.assign(
        spend=rng.normal(size=900), joined=timestamps.strftime("%Y-%m-%d"), at=timestamps.strftime("%H:%M")
    )
    table["y"] = table.zip.astype(int) % 2 + (table.region == "EU") + (table.member == "yes") + table.spend > 1
    table.to_csv(directory / "t.csv", index=False)
    run = tune_titanic.search(directory / "t.csv", "y", space=quick_space, trials=3, out=directory / "run", quiet=True)
    return (
        run.load(),
        tune_titanic.load(run.export(directory / "bundle").path),
        onnxruntime.InferenceSession(run.export(directory / "m.onnx", "onnx").path),
        tune_titanic.load_torch(run.export(directory / "m.safetensors", "torch").path),
        directory / "t.csv",
    )


@pytest.mark.filterwarnings("ignore:In column")
@settings(max_examples=60)
@given(st.lists(ROWS, min_size=1, max_size=6))
def test_exports_agree_on_irregular_cells(exports, rows):
    ensemble, bundle, session, module, _ = exports
    table = pd.DataFrame(rows)
    expected = ensemble.predict_proba(table)
    np.testing.assert_array_equal(bundle.predict_proba(table), expected)
    np.testing.assert_allclose(session.run(None, bundle.onnx_inputs(table))[0], expected, atol=1e-5)
    with torch.no_grad():
        np.testing.assert_allclose(module(module.encode(table)), expected, atol=1e-5)


def test_onnx_matches_category_codes_parsed_as_integers(exports):
    ensemble, _, session, _, path = exports
    table = pd.read_csv(path, keep_default_na=False)
    assert table.zip.dtype == np.int64
    np.testing.assert_allclose(
        session.run(None, ensemble.onnx_inputs(table))[0], ensemble.predict_proba(path), atol=1e-5
    )


@pytest.mark.filterwarnings("ignore:In column")
@pytest.mark.parametrize("name", CATEGORIES)
def test_onnx_graph_accepts_alternative_spellings(name, exports):
    ensemble, _, session, _, path = exports
    cells = ALTERNATIVE_SPELLINGS[name]
    table = pd.read_csv(path, dtype=str, nrows=len(cells)).assign(**{name: cells})
    inputs = ensemble.onnx_inputs(table) | {name: np.array(cells, object)}
    np.testing.assert_allclose(session.run(None, inputs)[0], ensemble.predict_proba(table), atol=1e-5)
