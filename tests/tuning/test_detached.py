"""Detached searches. The tests share it, and run in their order."""

import json
import shutil
from urllib.parse import quote

import numpy as np
import pytest

import tune_titanic
from tests.helpers import read_trial_records, wait_until
from tests.tuning.clusters import JOBS_URL, USER_CODE_SEARCH, Cluster, assert_user_code_ran
from tune_titanic.datasets import titanic

SUBMIT = """
import sys
from tune_titanic.storage.directory import RunDirectory
from tune_titanic.execution import jobs
jobs.submit_search(RunDirectory.open_existing(sys.argv[1]), sys.argv[2], float("inf"), 1, lambda *sizes: None)
"""
READ_PAGE = """
import sys, time, urllib.request
while "running" not in (page := urllib.request.urlopen(sys.argv[1]).read().decode()):
    time.sleep(0.5)
print(page)
"""


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        cluster.add_node("--num-cpus=1")
        yield cluster


def list_head_files(cluster, pattern):
    return list(cluster.directory.rglob(pattern))


def test_detached_search_is_monitored_stopped_and_fetched(cluster, tmp_path):
    run = tmp_path / "a run"
    other_address = dict.fromkeys(("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"), "http://127.0.0.1:9")
    cluster.run_cli("search", "--address", JOBS_URL, "--detach", "--time", "inf", "--out", run, env=other_address)
    assert "tune-titanic stop" in cluster.run_cli("resume", run, status=1).stderr
    wait_until(lambda: list_head_files(cluster, "ensemble.json"))
    dashboard = cluster.start_cli("dashboard", tmp_path, "--port", 0)
    try:
        page = cluster.run_python(READ_PAGE, dashboard.stdout.readline().split()[1])
    finally:
        dashboard.kill()
    assert f'<a href="/runs/{quote(run.name)}/">a run</a></td><td>detached' in page
    assert "On the cluster: running" in page

    assert "still running" in cluster.run_cli("fetch", run).stdout
    assert not read_trial_records(run, "failed")
    initial_stats = {path: path.stat() for path in run.glob("trials/*")}
    cluster.run_cli("stop", run)
    assert cluster.run_cli("status", run).stdout.startswith("stopped")
    process = cluster.run_cli("fetch", run)
    assert ("Fetched the complete run" in process.stdout, "Fetched " in process.stderr) == (True, True)
    unchanged = [path for path, stat in initial_stats.items() if path.stat().st_size == stat.st_size]
    assert unchanged
    assert all(path.stat().st_ino == initial_stats[path].st_ino for path in unchanged)
    assert list_head_files(cluster, "*.npy") + list_head_files(cluster, "*.safetensors") == []
    fetched_run = tune_titanic.Run(run)
    assert len(fetched_run.directory.load_verified_records()) > len(initial_stats)
    assert fetched_run.scores
    assert len(fetched_run.predict(titanic.TEST_PATH)) == 418


def test_run_larger_than_request_limit_is_uploaded_intact(cluster, titanic_run, copy_of):
    run = copy_of(titanic_run)
    for path in (run.directory.journal, run.directory.ensemble):
        path.unlink()
    shutil.rmtree(run.directory.trials.directory)
    np.save(run.directory.tables / "large.npy", large := np.random.default_rng(0).integers(2**63, size=14_000_000))
    cluster.run_python(SUBMIT, run.path, JOBS_URL)
    wait_until(lambda: list_head_files(cluster, "tune-titanic-runs/*/report.html"))
    np.testing.assert_array_equal(np.load(list_head_files(cluster, "large.npy")[0]), large)
    cluster.run_cli("stop", run.path)
    cluster.run_cli("ensemble", run.path, "--cutoff", 1)  # which fetches
    assert (len(read_trial_records(run.path, "complete")), list_head_files(cluster, "*.npy")) == (1, [])


def test_user_learners_and_metric_are_shipped_to_job(cluster, tmp_path):
    cluster.run_python(USER_CODE_SEARCH, JOBS_URL, tmp_path)
    wait_until(lambda: list_head_files(cluster, "tune-titanic-runs/*/report.html"), 300)
    cluster.run_cli("stop", tmp_path / "run")
    cluster.run_cli("fetch", tmp_path / "run")
    assert_user_code_ran(tmp_path / "run")


def test_fetching_unknown_job_leaves_local_run(cluster, titanic_run, copy_of):
    run = copy_of(titanic_run)
    run.directory.job.write_text(json.dumps({"address": JOBS_URL, "id": "tune-titanic-unknown"}))
    assert "with another token" in cluster.run_cli("resume", run.path, status=1).stderr
    assert cluster.run_cli("status", run.path).stdout.startswith("lost")
    assert "Fetched the complete run" in cluster.run_cli("fetch", run.path).stdout
    assert not run.directory.job.exists()


def test_run_resumes_locally_when_head_is_unreachable(cluster, titanic_run, copy_of):
    run = copy_of(titanic_run)
    run.directory.job.write_text(json.dumps({"address": JOBS_URL, "id": "tune-titanic-gone"}))
    cluster.kill_node(cluster.nodes[0])
    assert f"tune-titanic resume {run.path}" in cluster.run_cli("fetch", run.path, status=1).stderr
    assert "tune-titanic-runs/tune-titanic-gone" in cluster.run_cli("resume", run.path, "--trials", 1).stderr
    assert (len(read_trial_records(run.path)), run.directory.job.exists()) == (17, False)
