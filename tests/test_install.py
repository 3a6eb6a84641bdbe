"""The installed package, its declared dependencies and its kernel cache key."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
import venv
from importlib.metadata import distribution

import pandas as pd
import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.helpers import ROOT, make_customer_table, make_house_table
from tune_titanic.utils import jit

DEPENDENCIES = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]


def test_oldest_constraints_pin_each_uncapped_minimum():
    lines = (ROOT / "constraints-oldest.txt").read_text().splitlines()
    pins = [Requirement(line) for line in lines if not line.startswith("#")]
    expected = {pin.name: [(">=", Version(bound.version)) for bound in pin.specifier] for pin in pins}
    actual = {
        requirement.name: [(bound.operator, Version(bound.version)) for bound in requirement.specifier]
        for requirement in map(Requirement, DEPENDENCIES)
    }
    assert actual == expected


@pytest.mark.parametrize("pattern", jit._SOURCE_PATTERNS)
def test_kernel_cache_pattern_matches_source_file(pattern):
    assert list((ROOT / "tune_titanic").glob(pattern)), f"Edits to {pattern} would not invalidate the kernel cache."


def test_kernel_cache_key_covers_every_compiled_module():
    package = ROOT / "tune_titanic"
    decorator = re.compile(r"^@(jit_helper|jit_inline|define_entry_point|intrinsic)", re.MULTILINE)
    compiled_paths = {path for path in package.rglob("*.py") if decorator.search(path.read_text())}
    assert compiled_paths
    assert compiled_paths <= {path for pattern in jit._SOURCE_PATTERNS for path in package.glob(pattern)}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_runs_search(source, tmp_path):
    def run_command(*command, **options):
        return subprocess.run(command, check=True, capture_output=True, text=True, **{"cwd": tmp_path} | options).stdout

    if source == "wheel":
        run_command(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", ROOT)
        (package,) = (tmp_path / "dist").glob("*.whl")
    else:
        shutil.copytree(ROOT, tmp_path / "repo", ignore=shutil.ignore_patterns(".*", "__pycache__", "tests"))
        for command in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "all"],
        ):
            run_command("git", *command, cwd=tmp_path / "repo")
        package = f"git+{(tmp_path / 'repo').as_uri()}"
    run_command(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target",
        "site",
        package,
    )
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    assert str(tmp_path / "site") in run_command(
        sys.executable, "-c", "import tune_titanic; print(tune_titanic.__file__)", env=env
    )
    run_command(tmp_path / "site/bin/tune-titanic", "search", "--trials", "2", "--out", "run", env=env)
    assert len(pd.read_csv(tmp_path / "run/submission.csv")) == 418


def test_prediction_install_needs_neither_ray_torch_nor_optuna(customer_run, house_run, tmp_path):
    """The environment links only to the listed packages and their transitive dependencies."""
    requirements = [line for line in (ROOT / "requirements-predict.txt").read_text().splitlines() if line[0] != "#"]
    assert set(requirements) < set(DEPENDENCIES)
    venv.create(tmp_path / "env", symlinks=True)
    (site_packages,) = tmp_path.glob("env/lib/*/site-packages")
    (site_packages / "tune_titanic").symlink_to(ROOT / "tune_titanic")
    for requirement in map(Requirement, requirements):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            package = distribution(requirement.name)
            requirements += package.requires or []
            for name in {file.parts[0] for file in package.files} - {"..", *os.listdir(site_packages)}:  # noqa: PTH208
                (site_packages / name).symlink_to(package.locate_file(name))
    assert not {"ray", "torch", "optuna", "sklearn", "lightgbm"} & {path.name for path in site_packages.iterdir()}

    def run_light_cli(*arguments):
        command = [tmp_path / "env/bin/python", "-m", "tune_titanic", *arguments]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path).stderr

    for run, new_rows, name in (
        (customer_run, make_customer_table(50), "new.xlsx"),
        (house_run, make_house_table(50), "new.parquet"),
    ):
        (new_rows.to_excel if name.endswith("xlsx") else new_rows.to_parquet)(tmp_path / name, index=False)
        assert "Wrote 50 rows" in run_light_cli(
            "predict", run.export(tmp_path / "b").path, name, "--out", "out.parquet"
        )
        assert pd.read_parquet(tmp_path / "out.parquet").iloc[:, -1].tolist() == run.predict(new_rows).tolist()
    assert "An install for prediction has only `predict`" in run_light_cli("search")
