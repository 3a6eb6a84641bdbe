"""Runs and bundles that a release wrote open in every later one. Never regenerate the files in `stored/`."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import tune_titanic
from tests.helpers import ROOT
from tune_titanic.api.run import FORMATS
from tune_titanic.storage import checkpoint_retention
from tune_titanic.storage.migration import FORMAT_VERSION
from tune_titanic.tuning.spaces.files import parse_space

parametrize_by_release = pytest.mark.parametrize(
    "stored", sorted((ROOT / "tests/stored").iterdir()), ids=lambda path: path.name
)


@parametrize_by_release
@pytest.mark.parametrize("model", ["run", "bundle", "torch"])
def test_predictions_are_unchanged(stored, model):
    ensemble, rows, expected = (
        tune_titanic.load(stored / model),
        stored / "rows.csv",
        pd.read_csv(stored / "expected.csv"),
    )
    if "low" in expected:
        np.testing.assert_allclose(
            np.column_stack([ensemble.predict(rows), ensemble.predict_interval(rows)]), expected, rtol=1e-5
        )
    else:
        np.testing.assert_allclose(ensemble.predict_proba(rows), expected.iloc[:, 1:], atol=1e-5)
        if ensemble.target.name in expected:
            assert ensemble.predict(rows).tolist() == expected[ensemble.target.name].tolist()


@parametrize_by_release
def test_stored_run_can_be_resumed(stored, tmp_path):
    run = tune_titanic.Run(shutil.copytree(stored / "run", tmp_path / "run"))
    before = run.directory.load_records()
    complete = next(record for record in before if record.state == "complete")
    assert run.retrain(complete.number).loss == pytest.approx(complete.loss, rel=0.02)
    assert run.resume(trials=1, quiet=True).directory.load_records()[:-1] == before
    assert run.directory.report.exists()


def test_format_1_trials_keep_their_checkpoints_and_export_a_space(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_retention, "FINAL_SPARE_BYTES", 0)
    run = tune_titanic.Run(shutil.copytree(ROOT / "tests/stored/format-1/run", tmp_path / "run"))
    complete = run.trials.query("state == 'complete'")
    assert len(run.ensemble(cutoff=complete.error.min()).members) < len(complete)
    assert all(map(run.directory.trials.count_parameter_bytes, complete.trial))
    space = parse_space(run.export(tmp_path / "space.toml", "space").path.read_text(), "space.toml")
    assert space.list_starting_trials()[0].complete_configuration


@parametrize_by_release
def test_reading_changes_nothing_and_writing_marks_the_run_as_current(stored, tmp_path):
    run = tune_titanic.Run(shutil.copytree(stored / "run", tmp_path / "run"))
    scores, trials = run.scores, run.trials
    assert trials.weight.sum() == pytest.approx(1)
    for format in FORMATS:
        run.export(tmp_path / format, format)
    rows = stored / "rows.csv"
    np.testing.assert_array_equal(tune_titanic.load(tmp_path / "bundle").predict(rows), run.predict(rows))
    assert run.directory.manifest.read_bytes() == (stored / "run/run.json").read_bytes()
    run.ensemble()
    assert json.loads(run.directory.manifest.read_bytes())["format"] == FORMAT_VERSION
    for name, score in scores.items():
        assert run.scores[name].validation == pytest.approx(score.validation, rel=0.02)
