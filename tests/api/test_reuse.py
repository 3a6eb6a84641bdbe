"""Reusing a search's results: best parameters, exported spaces, warm starts and importances."""

import tomllib
from dataclasses import replace

import numpy as np
import pytest

import tune_titanic
from tests.helpers import QUICK_SPACE, make_customer_table, make_house_table, read_trials_csv, run_cli
from tune_titanic import UserError
from tune_titanic.inspection.hyperparameter_importance import compute_hyperparameter_importances


def list_configurations(run):
    return [record.configuration for record in run.directory.load_records()]


def list_member_configurations(run):
    trials_by_weight = run.trials.query("weight > 0").sort_values("weight", ascending=False, kind="stable").trial
    return [list_configurations(run)[number] for number in trials_by_weight]


@pytest.mark.parametrize(
    "build_space",
    [lambda best: best, lambda best: {"parameters": best}, lambda best: {"extends": "tabular", "start": [best]}],
)
def test_best_params_are_a_valid_space(build_space, house_run, search):
    best = house_run.best_params
    second_run = search(make_house_table(1500), "price", space=build_space(best), trials=1)
    assert second_run.best_params == best
    assert second_run.trials.rmse[0] == pytest.approx(
        house_run.trials.query("state == 'complete'").rmse.min(), rel=0.05
    )


def test_an_exported_space_starts_with_the_members(customer_run, search, tmp_path):
    assert "Wrote" in run_cli("export", customer_run.path, "--format", "space", "--out", tmp_path / "s.toml").stdout
    second_run = search(
        make_customer_table(900),
        "plan",
        space=tmp_path / "s.toml",
        trials=len(list_member_configurations(customer_run)),
    )
    assert list_configurations(second_run) == list_member_configurations(customer_run)


def test_boosting_only_space_predicts_a_regression_with_intervals(search):
    run, rows = (
        search(make_house_table(400), "price", space={"boosting": {"rounds": 60}}, trials=1),
        make_house_table(500, seed=1),
    )
    low, high = run.predict_interval(rows).T
    assert run.trials.learner.tolist() == ["boosting"]
    assert 0.8 < rows.price.between(low, high).mean() < 0.98


def test_layers_of_different_widths_are_one_value(search):
    run = search(make_customer_table(300), "plan", space={"parameters": {"width": "16-8", "epochs": 2}}, trials=1)
    assert (run.best_params["layers"], run.best_params["width"]) == (2, "16-8")
    assert "-16-8-3," in run.trials.net[0]


def test_from_run_inherits_members_and_options(search, tmp_path):
    options = {"metric": "mae", "drop": ["old"], "categorical": "rooms", "folds": 3, "id": "house_id"}
    first = search(make_house_table(300), "price", trials=4, space=tomllib.loads(QUICK_SPACE), **options)
    make_house_table(400).to_csv(tmp_path / "new.csv", index=False)
    arguments = ("--from", first.path, "--trials", 5, "--numeric", "rooms", "--out", tmp_path / "b")
    assert "--metric mae" in run_cli("search", tmp_path / "new.csv", *arguments).stdout
    second = tune_titanic.Run(tmp_path / "b")
    assert list_configurations(second)[: len(list_member_configurations(first))] == list_member_configurations(first)
    kinds = {column.name: column.kind for column in second.load().encoder.table_schema.columns}
    assert kinds == {"area": "number", "rooms": "number", "street": "category"}
    assert (second.directory.settings.metric, len(second.tables.dataset.plan.fixed)) == ("mae", 3)
    other = search(make_house_table(300), "old", name="c", from_run=first, space=None, trials=1)
    assert (other.directory.settings.task, other.directory.settings.metric) == ("classification", None)


def test_starting_trials_outside_an_extended_space_are_dropped_with_a_note(search, capsys):
    space = {"extends": "nets", "parameters": {"layers": np.int64(2), "width": (32, 64), "epochs": 3}}
    run = search(make_customer_table(300), "plan", space=space, trials=2, quiet=False)
    assert "starting trials, which fall outside the space by their" in capsys.readouterr().out
    assert run.trials.layers.tolist() == [2, 2]
    assert "extends" not in run.directory.space.read_text()
    with pytest.raises(UserError, match="Did you mean 'tabular'"):
        search(make_customer_table(300), "plan", name="b", space={"extends": "tabluar"})


def test_the_trial_table_has_every_searched_parameter(house_run):
    table, space = read_trials_csv(house_run.path), tomllib.loads(house_run.directory.space.read_text())
    for learner, trials in table.groupby("learner"):
        searched = {*space["parameters" if learner == "nets" else learner]} - {"epochs"}
        assert trials[list(searched)].notna().all(axis=None)
    nets = table.query("learner == 'nets'")
    np.testing.assert_allclose(nets.epochs_all_nets / nets.epochs_per_net, 10, rtol=1e-3)
    assert (nets.epochs_per_net <= nets.planned_epochs_per_net + 0.1).all()


def test_importance_covers_every_column(house_run, titanic_run):
    table = house_run.importance
    assert table.column.tolist() == ["area", "street", "rooms", "old"]
    assert table.importance[0] > 20 * abs(table.importance[3])
    assert titanic_run.importance.importance[0] > 0.05


def test_report_ranks_the_important_hyperparameter_first(search):
    parameters = {"learning_rate": [1e-6, 0.01], "beta2": [0.99, 0.999], "epochs": 4}
    run = search(make_customer_table(300), "plan", space={"sampler": "random", "parameters": parameters}, trials=24)
    first = run.directory.report.read_text().partition('id="hyperparameter-importances"')[2].split("<tr>")[2]
    assert "<td>learning_rate</td>" in first
    assert "<td>0.01</td>" in first


def test_inactive_hyperparameter_has_no_importance(house_run):
    (first, *_), dataset = (
        (record for record in house_run.directory.load_records() if record.learner == "nets"),
        house_run.tables.dataset,
    )

    def list_important_names(**changes):
        varied = [
            first.hyperparameters | changes | dict.fromkeys(("columns", "frequency"), 1 + index // 10)
            for index in range(20)
        ]
        records = [
            replace(first, hyperparameters=params, loss=index, state="complete") for index, params in enumerate(varied)
        ]
        return [importance.name for importance in compute_hyperparameter_importances(records, dataset)]

    assert (list_important_names(embedding="waves"), list_important_names(embedding="ramps")) == (["frequency"], [])
