"""Real heads and worker nodes, with token auth, in a network namespace that has only loopback."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

import tune_titanic
from tests.helpers import filter_running_processes, run_cli, skip_missing_requirement, start_cli, wait_until
from tune_titanic.utils.jit import get_cache_directory

HEAD_ADDRESS, JOBS_URL = "127.0.0.1:6379", "http://127.0.0.1:8265"
USER_CODE_SEARCH = """
import pathlib, sys
import numpy as np
import tune_titanic
from tests.helpers import make_house_table

address, directory = sys.argv[1], pathlib.Path(sys.argv[2])
(module_path := directory / "local_learners.py").write_text('''
import numpy as np, tune_titanic

class LeastSquares(tune_titanic.Learner):
    def fit(self, data, params):
        return np.linalg.lstsq(np.c_[data.x, np.ones(len(data.x))], data.y, rcond=1e-4)[0]

    def predict(self, model, x):
        return x @ model[:-1] + model[-1]
''')
sys.path.append(str(directory))
from local_learners import LeastSquares
module_path.unlink()  # the nodes share this disk, and must not import the module from it

class ShrunkLeastSquares(LeastSquares):
    def fit(self, data, params):
        return 0.9 * super().fit(data, params)

def compute_cost(y_true, y_pred):
    return np.mean(np.where(y_pred < y_true, 9, 1) * np.abs(y_true - y_pred))

tune_titanic.search(
    make_house_table(300),
    "price",
    learners=[LeastSquares(name="from_module"), ShrunkLeastSquares(name="from_main")],
    metric=tune_titanic.Metric(compute_cost),
    trials=2,
    address=address,
    detach=address.startswith("http"),
    out=directory / "run",
)
"""
"""Searches with a learner from a local module, a learner from `__main__` and a metric from `__main__`."""


def assert_user_code_ran(run_directory):
    run = tune_titanic.Run(run_directory)
    assert set(zip(run.trials.learner, run.trials.state, strict=True)) == {
        ("from_module", "complete"),
        ("from_main", "complete"),
    }
    assert (run.trials.compute_cost > 0).all()
    assert run.scores["compute_cost"].expected > 0


class Cluster:
    def __init__(self):
        directory = Path(tempfile.mkdtemp(dir="/tmp"))  # short, for Ray's sockets
        self.directory, self.nodes = directory, []
        unshare_command = [
            "unshare",
            "--net",
            "--map-root-user",
            "sh",
            "-c",
            "ip link set lo up && echo up && exec sleep 3600",
        ]
        self.namespace_process = psutil.Popen(unshare_command, stdout=subprocess.PIPE)
        if not self.namespace_process.stdout.readline():
            skip_missing_requirement("network namespaces and iproute2")
        self.command_prefix = [
            "nsenter",
            f"--target={self.namespace_process.pid}",
            "--net",
            "--user",
            "--preserve-credentials",
        ]
        (directory / "ray_bootstrap_config.yaml").write_text("{}")
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
            "HOME": str(directory),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "NUMBA_CACHE_DIR": str(get_cache_directory().parent),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": "a-token-for-this-test",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_health_check_period_ms": "500",
        }

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for node in (*reversed(self.nodes), self.namespace_process):
            self.kill_node(node)
        shutil.rmtree(self.directory, ignore_errors=True)

    def add_node(self, *options, missing_modules=(), site_code="", **variables):
        """Start a node. It cannot import this package or `missing_modules` unless they are shipped to it.

        Each of its Python processes runs `site_code` at startup.
        """
        node_directory = self.directory / f"n{len(self.nodes)}"
        node_directory.mkdir()
        for module in ("tune_titanic", *missing_modules):
            (node_directory / f"{module}.py").write_text("raise ImportError('not installed here')")
        (node_directory / "sitecustomize.py").write_text(site_code)
        role = ["--address", HEAD_ADDRESS, "--dashboard-agent-listen-port=0"] if self.nodes else ["--head"]
        ports = [
            f"--min-worker-port={11000 + 500 * len(self.nodes)}",
            f"--max-worker-port={11499 + 500 * len(self.nodes)}",
        ]
        command = [
            "ray",
            "start",
            "--block",
            f"--temp-dir={node_directory}",
            "--object-store-memory=100000000",
            *role,
            *ports,
            *options,
        ]
        env = self.env | {"PYTHONPATH": str(node_directory), "PYTHONUNBUFFERED": "1"} | variables
        with (node_directory / "log").open("w") as log:
            self.nodes.append(
                psutil.Popen([*self.command_prefix, *command], env=env, cwd=node_directory, stdout=log, stderr=log)
            )
        wait_until(
            lambda: "Ray runtime started" in (node_directory / "log").read_text() or self.nodes[-1].poll() is not None
        )
        assert self.nodes[-1].poll() is None, (node_directory / "log").read_text()
        return self.nodes[-1]

    def run_cli(self, *arguments, env=None, **options):
        return run_cli(*arguments, prefix=self.command_prefix, env=self.env | (env or {}), **options)

    def start_cli(self, *arguments):
        return start_cli(*arguments, prefix=self.command_prefix, env=self.env)

    def run_python(self, code, *arguments):
        command = [*self.command_prefix, sys.executable, "-c", code, *map(str, arguments)]
        process = subprocess.run(command, env=self.env, capture_output=True, text=True, timeout=180)
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout

    def kill_node(self, node):
        processes = [node, *node.children(recursive=True)] if filter_running_processes([node]) else []
        for process in processes:
            if filter_running_processes([process]):
                process.kill()
        return {process.pid for process in processes}
