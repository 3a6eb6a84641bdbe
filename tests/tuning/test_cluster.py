"""Searches that join a cluster. The tests share it, and run in their order."""

import pytest

import tune_titanic
from tests.helpers import make_house_table, read_trial_records, wait_until
from tests.tuning.clusters import HEAD_ADDRESS, JOBS_URL, USER_CODE_SEARCH, Cluster, assert_user_code_ran

FAULTY_GPUS = """
import sys, pathlib, ray, tune_titanic
from tune_titanic.execution import tune_loop

address, space, out = sys.argv[1:]

class FaultyRunner(tune_loop.TrialRunner):
    "GPU 0 fails validation. The others skip it and run torch on the CPU, and GPU 2 fails one trial."
    def _initialize_worker(self, request):
        from tune_titanic.learners.mlp import gpu_validation
        if request.device == "gpu" and int(ray.get_gpu_ids()[0]):
            gpu_validation.validate_gpu = lambda dataset, samples, **options: (samples[0], 100, 1)
        return super()._initialize_worker(request)

    def _train_to_milestone(self, milestone):
        if [*map(int, ray.get_gpu_ids())] == [2] and not (marker := pathlib.Path(out + ".error")).exists():
            import os
            marker.write_text(f"{self._assignment.number} {os.getpid()}")
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return super()._train_to_milestone(milestone)

def stop_after_three_workers():
    import os, signal, time
    from tests.helpers import read_trial_records
    while len({record.worker for record in read_trial_records(pathlib.Path(out), "complete")}) < 3:
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)

import threading
threading.Thread(target=stop_after_three_workers, daemon=True).start()
tune_loop.TrialRunner = FaultyRunner
tune_titanic.search(address=address, space=space, time=150, cutoff=1, out=out)
"""


@pytest.fixture(scope="module")
def bare_cluster():
    with Cluster() as cluster:
        cluster.add_node("--num-cpus=0")
        yield cluster


@pytest.fixture(scope="module")
def cluster(bare_cluster):
    bare_cluster.add_node("--num-cpus=1")
    return bare_cluster


def get_worker_pid(record):
    return int(record.worker.rpartition(":")[2] or 0)


def test_search_without_workers_fails_with_resume_command(bare_cluster, tmp_path):
    process = bare_cluster.run_cli(
        "search", "--address", HEAD_ADDRESS, "--cpus", 4, "--time", 12, "--out", tmp_path / "run", status=1
    )
    assert "got no worker in its time: it needs 4 CPUs, and the cluster has 0" in process.stderr
    assert f"resume {tmp_path / 'run'} --address {HEAD_ADDRESS}" in process.stderr
    assert not read_trial_records(tmp_path / "run")


def test_fold_count_follows_cluster_cpu_count(cluster, tmp_path):
    """Titanic gets 6 folds with a budget of 20 core-seconds, and the cluster has one CPU."""
    options = ["--space", "tabular", "--time", 20, "--trials", 1, "--cutoff", 1]
    assert (
        "in 6 folds" in cluster.run_cli("search", "--address", HEAD_ADDRESS, *options, "--out", tmp_path / "a").stdout
    )
    detached = cluster.run_cli("search", "--address", JOBS_URL, "--detach", *options, "--out", tmp_path / "b")
    cluster.run_cli("stop", tmp_path / "b")
    assert "in 6 folds" in detached.stdout


@pytest.mark.slow
def test_trial_is_retried_after_its_node_dies(cluster, tmp_path):
    run, space = tmp_path / "run", tmp_path / "slow.toml"
    space.write_text(
        "[early_stopping]\nrungs = 2\nreduction = 2\n[parameters]\nepochs = [15000]\n"
        + "[[start]]\nepochs = 15000\n" * 999
    )
    search = cluster.start_cli(
        "search", "--address", HEAD_ADDRESS, "--space", space, "--time", "inf", "--cutoff", 1, "--out", run
    )
    try:
        wait_until(lambda: read_trial_records(run) or search.poll() is not None)
        late_node = cluster.add_node("--num-cpus=1")

        def list_trials_on_late_node():
            pids = {child.pid for child in late_node.children(recursive=True)}
            return [
                record
                for record in read_trial_records(run, "running")
                if get_worker_pid(record) in pids and len(record.rung_losses) == 1
            ]

        (interrupted_record,) = wait_until(list_trials_on_late_node)
        killed_pids = cluster.kill_node(late_node)
        wait_until(lambda: read_trial_records(run)[interrupted_record.number].state != "running")
    finally:
        search.terminate()
        stdout, stderr = search.communicate(timeout=60)
    retried_record = read_trial_records(run)[interrupted_record.number]
    assert (search.returncode, retried_record.state, get_worker_pid(retried_record) in killed_pids) == (
        0,
        "complete",
        False,
    ), stdout + stderr
    assert not read_trial_records(run, "failed")


def test_wrong_token_or_address_is_rejected(cluster, tmp_path):
    for options in (["--address", HEAD_ADDRESS], ["--address", JOBS_URL, "--detach"]):
        process = cluster.run_cli(
            "search", *options, "--out", tmp_path / "run", env={"RAY_AUTH_TOKEN": "wrong"}, status=1
        )
        assert "RAY_AUTH_TOKEN" in process.stderr
    assert (
        "Cannot connect to 127.0.0.1:9"
        in cluster.run_cli("search", "--address", "127.0.0.1:9", "--out", tmp_path / "run", status=1).stderr
    )
    assert not (tmp_path / "run").exists()


def test_ray_client_is_rejected(tmp_path):
    for detach in (False, True):
        with pytest.raises(tune_titanic.UserError, match="uses Ray Client, which is not supported"):
            tune_titanic.search(address="ray://127.0.0.1:9", detach=detach, out=tmp_path / "run", quiet=True)


def test_concurrent_searches_split_workers(cluster, tmp_path, quick_space):
    node, searches = cluster.add_node("--num-cpus=1"), []
    first, second = tmp_path / "first", tmp_path / "second"
    options = ["--address", HEAD_ADDRESS, "--space", quick_space, "--cutoff", 1]

    def get_workers(run, since=0):
        return {record.worker for record in read_trial_records(run, "complete") if record.number >= since}

    try:
        searches.append(cluster.start_cli("search", *options, "--time", "inf", "--cpus", 5, "--out", first))
        wait_until(lambda: len(get_workers(first)) == 2)
        searches.append(cluster.start_cli("search", *options, "--time", "inf", "--out", second))
        wait_until(lambda: get_workers(second))
        previous_trial_count = len(read_trial_records(first))
        wait_until(lambda: get_workers(first, previous_trial_count) and len(read_trial_records(second, "complete")) > 3)
        assert (len(get_workers(first, previous_trial_count)), len(get_workers(second))) == (1, 1)
        searches[0].terminate()
        wait_until(lambda: len(get_workers(second)) == 2)
    finally:
        for search in searches:
            search.terminate()
        assert [search.wait(60) for search in searches] == [0, 0]
        cluster.kill_node(node)


@pytest.mark.slow
def test_gpus_are_validated_and_failed_worker_is_replaced(cluster, tmp_path, quick_space):
    node, run = cluster.add_node("--num-cpus=0", "--num-gpus=3"), tmp_path / "run"
    (tmp_path / "all.toml").write_text(quick_space.read_text().replace("rungs = 1", "rungs = 0"))
    try:
        output = cluster.run_python(FAULTY_GPUS, HEAD_ADDRESS, tmp_path / "all.toml", run)
    finally:
        cluster.kill_node(node)
    (rejection,) = (line for line in output.splitlines() if "GPU" in line)
    assert rejection.startswith("GPU 0 of ")
    assert rejection.endswith("cannot use it through CUDA.")
    number, failed_pid = map(int, run.with_suffix(".error").read_text().split())
    gpu_records = [record for record in read_trial_records(run, "complete") if record.device != "cpu"]
    assert len({get_worker_pid(record) for record in gpu_records} - {failed_pid}) == 2
    assert all(record.error < 0.25 for record in gpu_records)
    assert (read_trial_records(run)[number].state, read_trial_records(run, "failed")) == ("complete", [])
    assert {record.number for record in gpu_records} & {member.trial for member in tune_titanic.load(run).members}


def test_regression_trains_nets_and_trees(cluster, tmp_path):
    make_house_table(400).to_csv(tmp_path / "t.csv", index=False)
    cluster.run_cli(
        "search",
        tmp_path / "t.csv",
        "--target",
        "price",
        "--address",
        HEAD_ADDRESS,
        "--trials",
        5,
        "--out",
        tmp_path / "run",
    )
    assert {record.learner for record in read_trial_records(tmp_path / "run", "complete")} >= {"nets", "boosting"}
    assert tune_titanic.Run(tmp_path / "run").scores["r2"].expected > 0.7


def test_user_learners_and_metric_are_shipped_to_workers(cluster, tmp_path):
    cluster.run_python(USER_CODE_SEARCH, HEAD_ADDRESS, tmp_path)
    assert_user_code_ran(tmp_path / "run")


PATCH_VERSION_OVERRIDE = """
import collections, sys
Version = collections.namedtuple("Version", "major minor micro releaselevel serial")
sys.version_info = Version(*sys.version_info[:2], 99, "final", 0)
"""


@pytest.mark.parametrize(
    ("fault", "expected_message"),
    [
        ({"missing_modules": ["numba"]}, "cannot import numba"),
        ({"site_code": PATCH_VERSION_OVERRIDE, "RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL": "minor"}, ".99 with Ray"),
    ],
)
def test_incompatible_node_is_reported(cluster, tmp_path, fault, expected_message):
    node = cluster.add_node("--num-cpus=1", **fault)
    try:
        assert (
            expected_message
            in cluster.run_cli("search", "--address", HEAD_ADDRESS, "--out", tmp_path / "run", status=1).stderr
        )
    finally:
        cluster.kill_node(node)


def test_head_failure_ends_search_and_keeps_results(cluster, tmp_path, quick_space):
    """This test must be last, since it kills the cluster."""
    run = tmp_path / "run"
    options = ["--address", HEAD_ADDRESS, "--space", quick_space, "--time", "inf", "--cutoff", 1, "--out", run]
    search = cluster.start_cli("search", *options)
    try:
        wait_until(lambda: read_trial_records(run, "complete") or search.poll() is not None)
        cluster.kill_node(cluster.nodes[0])
        stdout, stderr = search.communicate(timeout=45)
    finally:
        cluster.kill_node(search)
    assert (search.returncode, "Traceback" in stderr, "StackTrace" in stderr) == (1, False, False), stdout + stderr
    assert "Ray died" in stderr.splitlines()[-1]
    assert f"tune-titanic resume {run} --address {HEAD_ADDRESS}" in stderr
    assert tune_titanic.Run(run).scores
    assert (run / "report.html").exists()
