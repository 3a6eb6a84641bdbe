"""Searches inside a user's process: its threads, its forks, its global state and `uv run`."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT

EXECUTION_DIRECTORY = ROOT / "tune_titanic/execution"


@pytest.fixture(scope="module")
def host_process(tmp_path_factory):
    """Run `host_program.py` under a shell whose command line is `uv run`, which is how Ray detects uv."""
    directory = tmp_path_factory.mktemp("host")
    (directory / "uv").symlink_to("/bin/sh")
    (directory / "run").write_text('"$@"\nexit $?\n')
    command = [directory / "uv", "run", sys.executable, "-P", Path(__file__).with_name("host_program.py")]
    # Libraries that this process has imported may have set variables, which would hide the same change there.
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "KMP_"))}
    process = subprocess.run(command, cwd=directory, env=variables, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    return process


@pytest.fixture(scope="module")
def results(host_process):
    return json.loads(host_process.stdout)


@pytest.mark.parametrize("cause", ["import", "threads", "main thread"])
def test_global_state_is_unchanged(results, cause):
    assert results[f"changes by {cause}"] == {}


def test_quiet_search_emits_no_log_line_or_warning(host_process):
    assert host_process.stderr == ""


def test_searches_in_threads_complete_on_one_ray(results):
    (first_state, first_session), (second_state, second_session) = results["threads"]
    assert (first_state, second_state, second_session) == ("complete", "complete", first_session)


def test_time_budget_excludes_wait_for_other_search(results):
    assert results["after waiting"] == ["complete"]


def test_forked_child_is_told_to_use_spawn(results):
    assert results["child error"].startswith("UserError: ")
    assert '"spawn"' in results["child error"]


def test_ray_survives_exit_of_its_starting_thread_and_of_forked_children(results):
    assert results["child exit codes"] == [0, 7]
    assert results["after forks"] == results["threads"][0]
    assert results["worker count"] == 1


def test_uv_run_adds_no_runtime_environment(results):
    assert results["runtime_env"] == {}


def test_only_ray_compat_uses_private_names_of_other_objects():
    def is_private(name):
        return name.startswith("_") and not name.startswith("__") and name != "_fields"

    def list_private_names(node):
        if isinstance(node, ast.Attribute):
            return [node.attr] if is_private(node.attr) and ast.unparse(node.value) != "self" else []
        if isinstance(node, ast.ImportFrom):
            return list(filter(is_private, [*node.module.split("."), *(alias.name for alias in node.names)]))
        return [node.arg] if isinstance(node, ast.keyword) and is_private(node.arg or "") else []

    module_names = {
        path.name
        for path in EXECUTION_DIRECTORY.glob("*.py")
        if any(map(list_private_names, ast.walk(ast.parse(path.read_text()))))
    }
    assert module_names == {"ray_compat.py"}
