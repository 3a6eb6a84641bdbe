"""Whole searches on a real local Ray."""

import subprocess
import sys

import numpy as np
import optuna
import pandas as pd
import psutil
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage
from sklearn.metrics import balanced_accuracy_score, f1_score, roc_auc_score

import tune_titanic
from tests.helpers import (
    QUICK_SPACE,
    make_customer_table,
    make_house_table,
    prepare_table,
    read_trial_records,
    read_trials_csv,
    run_cli,
)
from tune_titanic import UserError
from tune_titanic.datasets import titanic
from tune_titanic.execution import session
from tune_titanic.tuning import pool
from tune_titanic.tuning.quotas import ResourceClaim, ResourceSnapshot, WorkerQuota


def test_the_default_search_writes_a_kaggle_submission(titanic_search):
    run, process = titanic_search
    submission = pd.read_csv(run.path / "submission.csv")
    assert (run.path / "submission.csv").read_text().startswith("PassengerId,Survived\n892,0\n")
    assert submission.PassengerId.tolist() == list(range(892, 1310))
    assert submission.Survived.tolist() == run.predict(titanic.TEST_PATH).tolist()
    assert 1 - run.scores["error"].validation >= 0.835
    assert process.stderr == ""
    for part in ("Left out 'PassengerId'", "best error", "cutoff 0.2", "submission.csv", "report.html"):
        assert part in process.stdout


def test_the_trial_table_and_the_optuna_study_agree(titanic_run):
    table = read_trials_csv(titanic_run.path)
    assert table.trial.tolist() == list(range(16))
    assert set(table.state) == {"complete", "pruned"}
    assert table.net.str.fullmatch(r"FCDNN\(\d+(-\d+)+-2,\w+\)").all()
    members = table[(table.state == "complete") & (table.error <= 0.2)]
    odds = np.log(np.sqrt((1 - members.error) / members.error))
    np.testing.assert_allclose(table.weight, (odds / odds.sum()).reindex(table.index, fill_value=0))
    study = optuna.load_study(
        study_name=None, storage=JournalStorage(JournalFileBackend(str(titanic_run.directory.journal)))
    )
    assert [trial.state.name.lower() for trial in study.trials] == table.state.tolist()
    assert study.best_value == pytest.approx(table.log_loss[table.state == "complete"].min())


def test_early_stopping_saves_work_and_keeps_no_weights(titanic_run):
    for record in titanic_run.directory.load_records():
        progress = record.epochs / (10 * record.hyperparameters["epochs"])
        assert progress == pytest.approx(0.5 if record.state == "pruned" else 1, abs=0.01)
        assert (titanic_run.path / f"trials/{record.number:05d}.safetensors").exists() == (record.state == "complete")


def test_workers_are_reused(search):
    assert search(trials=12, cpus=2, cutoff=1).trials.worker.nunique() <= 2


def test_search_with_an_initial_quota_of_zero_starts_when_it_gets_a_worker(search, monkeypatch):
    quotas, compute_quota = [WorkerQuota(0, 0)] * 4, pool.compute_worker_quota
    monkeypatch.setattr(pool, "compute_worker_quota", lambda *inputs: (quotas or [compute_quota(*inputs)]).pop())
    snapshots = {"cpu": ResourceSnapshot(1, 0, {"other": ResourceClaim(1, 0)}), "gpu": ResourceSnapshot(0, 0, {})}
    get_snapshots = session.get_resource_snapshots
    monkeypatch.setattr(
        session, "get_resource_snapshots", lambda **flags: snapshots if quotas else get_snapshots(**flags)
    )
    assert search(trials=1, cutoff=1, time=100).trials.state.tolist() == ["complete"]
    assert not quotas


def test_the_fcdnn_space_gives_every_net_its_own_91_rows(search):
    run = search(space="fcdnn", trials=24, cutoff=0.3)
    complete = read_trial_records(run.path, "complete")
    assert all(record.net.startswith("FCDNN(26-") and round(record.error * 91, 6) % 1 == 0 for record in complete)
    splits = {tuple(run.tables.dataset.plan.get_validation_rows(record.seed)) for record in complete}
    assert (len(splits), {len(rows) for rows in splits}) == (len(complete), {91})
    assert 0.1 < run.scores["error"].expected < 0.35
    with pytest.raises(UserError, match="same rows"):
        run.ensemble(weights="greedy")


def test_the_three_layer_space(search):
    run = search(space="three-layer", trials=3)
    first = run.directory.load_records()[0]
    assert (first.net, first.state, first.epochs) == ("FCDNN(7-120-2,sigmoid)", "complete", 62.5)
    assert {point[0] for point in first.curve} >= set(range(1, 63))
    assert run.tables.dataset.plan.get_validation_rows(0).tolist() == list(range(800, 891))


def test_diverged_trials_fail_alone(search):
    text = '[parameters]\noptimizer = "SGD"\nlearning_rate = [0.05, 1e30]\nepochs = 20\n'
    trials = search(text=text, trials=12, cutoff=0.3).trials
    diverged = trials[trials.learning_rate > 1]
    assert (set(diverged.state), set(diverged.reason), diverged.weight.sum()) == ({"failed"}, {"diverged"}, 0)
    assert trials.weight.sum() == pytest.approx(1)


def test_a_trial_out_of_memory_fails_alone(tmp_path):
    text = "start = [{width = 4096}, {width = 4}]\n[validation]\nfolds = 50\n"
    text += "[parameters]\nlayers = 16\nwidth = [4096, 4]\nepochs = 2\n"
    (tmp_path / "huge.toml").write_text(text)
    limited = ["prlimit", f"--data={5 * 2**30}"]
    run_cli(
        "search",
        "--space",
        tmp_path / "huge.toml",
        "--trials",
        2,
        "--cpus",
        1,
        "--cutoff",
        1,
        "--out",
        tmp_path / "run",
        prefix=limited,
    )
    huge, small = read_trial_records(tmp_path / "run")
    assert (huge.state, "MemoryError" in huge.reason, small.state) == ("failed", True, "complete")


def test_timeout_prunes_running_trials(search, tmp_path):
    with pytest.raises(UserError, match=r"No trial completed \(out of time\).*tune-titanic resume"):
        search(text="[parameters]\nepochs = 1e9\n", time=12)
    assert {(record.state, record.reason) for record in read_trial_records(tmp_path / "run")} == {
        ("pruned", "out of time")
    }
    assert (tmp_path / "run/report.html").exists()


def test_the_shortest_search_still_gives_an_ensemble(search):
    assert search(make_customer_table(3000), "plan", space=None, time=0.1).scores["error"].expected < 0.4


def test_a_missed_cutoff_names_the_command_that_succeeds(tmp_path, quick_space):
    process = run_cli(
        "search", "--space", quick_space, "--trials", 3, "--cutoff", 0.01, "--out", "run", cwd=tmp_path, status=1
    )
    best = min(record.error for record in read_trial_records(tmp_path / "run", "complete"))
    assert f"the best error was {best:.4f}" in process.stderr
    assert not (tmp_path / "run/submission.csv").exists()
    run_cli(*process.stderr.partition("run: tune-titanic")[2].split(), cwd=tmp_path)
    assert len(pd.read_csv(tmp_path / "run/submission.csv")) == 418


def test_a_seed_repeats_the_ensemble_and_any_trial(search):
    table = make_customer_table(300)
    first, second, other = (
        search(table, "plan", trials=14, cpus=1, seed=seed, name=f"{n}") for n, seed in enumerate([5, 5, 6])
    )
    np.testing.assert_array_equal(first.predict_proba(table), second.predict_proba(table))
    assert not np.array_equal(first.predict_proba(table), other.predict_proba(table))
    for record in read_trial_records(first.path, "complete"):
        stored = first.directory.read_predictions(record.number)
        np.testing.assert_array_equal(first.retrain(record.number).validation, stored)


def test_resume_extends_a_run_that_has_moved(search, tmp_path):
    make_customer_table(300).to_csv(tmp_path / "t.csv", index=False)
    before = search(
        tmp_path / "t.csv", "plan", trials=20, text='sampler = "random"\n' + QUICK_SPACE
    ).directory.load_records()
    (tmp_path / "t.csv").unlink()
    after = tune_titanic.resume(
        (tmp_path / "run").rename(tmp_path / "moved"), trials=20, cpus=1, quiet=True
    ).directory.load_records()
    assert after[:20] == before
    assert (
        len({record.hyperparameters["learning_rate"] for record in after})
        == len({record.seed for record in after})
        == 40
    )
    for record in after[20:]:
        threshold = np.median([other.rung_losses[0] for other in after[: record.number] if other.rung_losses])
        assert not record.rung_losses or (record.state == "pruned") == (record.rung_losses[0] > threshold)
    for path in (tmp_path / "moved").rglob("*.*"):
        assert bytes(tmp_path) not in path.read_bytes(), path


def test_the_sampler_remembers_the_run(search):
    text = (
        "[early_stopping]\nrungs = 0\n[parameters]\nepochs = 3\nlearning_rate = {low = 1e-9, high = 0.03, log = true}"
    )
    run = search(make_customer_table(300), "plan", trials=25, cpus=1, text=text).resume(trials=9, quiet=True)
    assert (run.trials.learning_rate[25:] > 1e-4).sum() >= 7  # a third would be, by chance


@pytest.mark.parametrize("metric", ["auc", "f1", "balanced_accuracy"])
def test_metric_determines_decisions_and_the_submission(search, metric):
    train, test = (
        make_customer_table(row_count, seed).assign(plan=lambda frame: np.where(frame.spend > 1500, "rare", "usual"))
        for seed, row_count in enumerate((800, 5000))
    )
    for seed, table in enumerate((train, test), 9):
        table["spend"] *= np.random.default_rng(seed).lognormal(0, 0.7, len(table))
    run = search(train, "plan", test=test, metric=metric, trials=4, cpus=1)
    submission, probabilities = pd.read_csv(run.path / "submission.csv"), run.predict_proba(test)[:, 0]
    assert list(submission) == ["customer_id", "plan"]
    rare, predicted_rare = test.plan == "rare", run.predict(test) == "rare"
    scorers = {"auc": roc_auc_score, "f1": f1_score, "balanced_accuracy": balanced_accuracy_score}
    actual = scorers[metric](rare, probabilities if metric == "auc" else predicted_rare)
    assert run.scores[metric].low <= actual <= run.scores[metric].high
    if metric == "auc":
        np.testing.assert_allclose(submission.plan, probabilities, atol=1e-6)
    else:
        assert submission.plan.tolist() == run.predict(test).tolist()
        assert (submission.plan == "rare").sum() > (probabilities > 0.5).sum()


def test_single_row_class_and_user_validation_table(search):
    train = make_customer_table(300)
    train.loc[7, "plan"] = "alone"
    assert "alone" in search(train, "plan", trials=2).load().classes_
    run = search(train, "plan", validation=make_customer_table(77, 1), trials=2, name="split")
    assert len(pd.read_csv(run.export(run.path / "oof.csv", "oof").path)) == 77
    assert len(prepare_table(train, target="plan").dataset.plan.get_splits(0)) == 10


def test_ray_is_reused_and_a_users_own_is_left_running(search, tmp_path, quick_space):
    import ray

    search(trials=1, cutoff=1, name="a")
    session_name = ray.get_runtime_context().get_session_name()
    search(trials=1, cutoff=1, name="b")
    assert ray.get_runtime_context().get_session_name() == session_name

    code = f"""
import ray, tune_titanic
from tune_titanic.execution.local import LocalRay
users = LocalRay()  # a Ray that the searches know nothing of
users.ensure_started(1, False)
run = tune_titanic.search(space={str(quick_space)!r}, trials=2, cutoff=1, out="own", quiet=True)
print(len(run.trials), users.is_running, ray.get(ray.remote(lambda: 7).remote(), timeout=60))
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split() == ["2", "True", "7"]


def test_the_next_search_reuses_the_workers_or_replaces_a_dead_one(search):
    def search_and_get_worker(name, table, target):
        run = search(table, target, name=name, trials=1, cpus=1)
        assert run.trials.state.tolist() == ["complete"]
        return run.trials.worker[0]

    first = search_and_get_worker("first", make_customer_table(200), "plan")
    assert search_and_get_worker("second", make_house_table(100), "price") == first
    psutil.Process(int(first.rpartition(":")[2])).kill()
    assert search_and_get_worker("third", make_customer_table(200), "plan") != first
