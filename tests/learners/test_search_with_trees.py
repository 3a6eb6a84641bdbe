import os
import subprocess
import sys

import numpy as np
import pandas as pd

from tests.helpers import read_trial_records, run_cli


def make_threshold_table(row_count, seed=0):
    """Return a table that suits trees: the target depends on thresholds of 2 of its 30 columns."""
    x = pd.DataFrame(np.random.default_rng(seed).normal(size=(row_count, 30))).add_prefix("x")
    return x.assign(y=(x.x0 > 0.3) ^ (x.x1 > 1))


def test_default_search_ensembles_trees_and_bundle_imports_no_tree_library(search, tmp_path):
    run = search(make_threshold_table(1000), "y", space=None, trials=11, folds=2, cpus=1)
    assert {record.learner for record in read_trial_records(run.path, "complete")} == {"nets", "boosting", "forest"}
    assert run.trials.query("not net.str.startswith('FCDNN')").weight.sum() > 0.3
    for number in {record.learner: record.number for record in read_trial_records(run.path, "complete")}.values():
        np.testing.assert_array_equal(run.retrain(number).validation, run.directory.read_predictions(number))
    run.export(tmp_path / "b")
    make_threshold_table(500, seed=1).to_csv(tmp_path / "new.csv", index=False)
    code = "import sys, tune_titanic; print(*tune_titanic.load('b').predict('new.csv'))\n"
    code += "assert not {'lightgbm', 'sklearn'} & set(sys.modules)"
    predicted = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split()
    assert np.mean(predicted == make_threshold_table(500, seed=1).y.astype(str)) > 0.97


def test_nets_space_has_no_trees_and_is_default_for_trending_target(search):
    trend = make_threshold_table(200).assign(day=range(200), y=np.arange(200) * 1.5)
    assert search(trend, "y", space=None, order="day", trials=1, name="trend").directory.settings.space == "nets"
    assert (
        search(make_threshold_table(200), "y", space="nets", trials=5, folds=2)
        .trials.net.str.startswith("FCDNN(")
        .all()
    )


def test_library_import_error_fails_only_its_own_trials(tmp_path):
    (tmp_path / "lightgbm.py").write_text("raise OSError('libomp.dylib is missing')")
    (tmp_path / "space.toml").write_text(
        'start = [{learner = "nets"}, {learner = "boosting"}]\n[parameters]\nepochs = 3\n[boosting]\nrounds = 5'
    )
    make_threshold_table(200).to_csv(tmp_path / "t.csv", index=False)
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    options = ["--target", "y", "--space", "space.toml", "--trials", 12, "--cpus", 1, "--out", "run"]
    assert "LightGBM: libomp.dylib is missing" in run_cli("search", "t.csv", *options, cwd=tmp_path, env=env).stdout
    assert [record.number for record in read_trial_records(tmp_path / "run", "failed")] == [1]
