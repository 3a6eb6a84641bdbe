"""Run tune-titanic, or the project's checks, from a checkout on a machine that has only Python.

python3 scripts/run.py search [OPTIONS]    any tune-titanic command
python3 scripts/run.py check [PYTEST ARGUMENTS]    lint, types and tests
python3 scripts/run.py check-oldest [PYTEST ARGUMENTS]    representative tests on the oldest supported dependencies

The first call installs the versions in constraints.txt into .venv, or those in constraints-oldest.txt into
.venv-oldest.
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV_DIRECTORY = ROOT / ".venv"
PYTHON = VENV_DIRECTORY / "bin/python"
OLDEST_VENV_DIRECTORY = ROOT / ".venv-oldest"
OLDEST_TESTS = (
    "tests/io",
    "tests/test_stored_formats.py",
    "tests/learners/test_contract.py",
    "tests/learners/test_user_learners.py",
    "tests/ensemble/test_prediction.py",
    "tests/visualization/test_report.py",
    "tests/test_cli.py",
)
"""Their fixtures run searches from the CLI and from Python."""


def hash_requirements(constraints: str = "constraints.txt") -> str:
    contents = (ROOT / constraints).read_bytes() + (ROOT / "pyproject.toml").read_bytes()
    return hashlib.sha256(contents + bytes(ROOT)).hexdigest()


def install_dependencies(directory: Path, constraints: str, *, development: bool) -> None:
    """Install the package into the virtual environment `directory`, unless it is up to date with `constraints`."""
    stamp, python = directory / "installed", directory / "bin/python"
    expected_stamp = hash_requirements(constraints) + ("+dev" if development else "")
    if stamp.exists() and stamp.read_text().startswith(expected_stamp):
        return
    print(f"Installing into {directory}. This takes a few minutes, once.", file=sys.stderr)
    if not python.exists():
        venv.create(directory, with_pip=True, symlinks=True)
    pip = [str(python), "-m", "pip", "install", "-qq", "--constraint", constraints, "--editable"]
    run_command(*pip, ".[dev]" if development else ".")
    stamp.write_text(expected_stamp)


def run_command(*command: str) -> None:
    if status := subprocess.call(command, cwd=ROOT):
        sys.exit(status)


def run_checks(pytest_arguments: list[str]) -> None:
    run_command(str(PYTHON), "-m", "ruff", "check")
    run_command(str(PYTHON), "-m", "ruff", "format", "--check")
    run_command(str(PYTHON), "-m", "mypy")
    run_command(str(PYTHON.with_name("lint-imports")))
    # The tests start hundreds of processes, and with PYTHONDONTWRITEBYTECODE each would compile the package.
    run_command(str(PYTHON), "-m", "compileall", "-q", "tune_titanic")
    pytest = (str(PYTHON), "-m", "pytest")
    if pytest_arguments:
        run_command(*pytest, *pytest_arguments)
        return
    # Tests of Ray often wait, so they run in two processes, and the CPU-bound tests run at a low priority.
    ray_tests = (*pytest, "-m", "not (quick or contract or slow)")
    commands = [
        ["nice", "-n", "19", *pytest, "-q", "-m", "quick or contract"],
        [*ray_tests, "-q", "tests/tuning"],
        [*ray_tests, "--ignore", "tests/tuning"],
    ]
    sys.exit(any([process.wait() for process in [subprocess.Popen(command, cwd=ROOT) for command in commands]]))  # noqa: C419


def run_oldest_checks(pytest_arguments: list[str]) -> None:
    """Run `OLDEST_TESTS` on the oldest dependencies. Test paths in `pytest_arguments` replace them."""
    install_dependencies(OLDEST_VENV_DIRECTORY, "constraints-oldest.txt", development=True)
    default_paths = f"testpaths={' '.join(OLDEST_TESTS)}"
    run_command(str(OLDEST_VENV_DIRECTORY / "bin/python"), "-m", "pytest", "-o", default_paths, *pytest_arguments)


def main(arguments: list[str]) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("tune-titanic needs Python 3.11 or newer.")
    if arguments[:1] == ["check-oldest"]:
        run_oldest_checks(arguments[1:])
        return
    is_check = arguments[:1] == ["check"]
    install_dependencies(VENV_DIRECTORY, "constraints.txt", development=is_check)
    command = [str(PYTHON), "-m", "tune_titanic", *arguments]
    if is_check:
        run_checks(arguments[1:])
    else:
        os.execv(PYTHON, command)


if __name__ == "__main__":
    main(sys.argv[1:])
