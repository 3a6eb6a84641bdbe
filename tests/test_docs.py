"""The commands and examples in the README and the manual work as written."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys

import pandas as pd
import pytest

from tests.helpers import ROOT, make_customer_table, make_house_table, run_cli
from tune_titanic.learners.base import BUILT_IN_LEARNERS, get_planner_class
from tune_titanic.tuning.spaces.files import parse_space

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    table = make_customer_table(500).rename(columns={"plan": "churn"})
    table[:400].to_csv(tmp_path / "customers.csv", index=False)
    table[400:].drop(columns="churn").to_csv(tmp_path / "new-customers.csv", index=False)
    sales = make_house_table(500).assign(sold=pd.date_range("2020-01-01", periods=500))
    sales[:400].to_csv(tmp_path / "houses.csv", index=False)
    sales[400:].drop(columns="price").to_csv(tmp_path / "new-houses.csv", index=False)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def checkout(tmp_path_factory):
    """Return a copy of the launcher, whose `.venv` is up to date and forwards to the test environment."""
    root = tmp_path_factory.mktemp("checkout")
    for name in ("scripts/run.py", "constraints.txt", "pyproject.toml"):
        (root / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, root / name)
    python = root / ".venv/bin/python"
    python.parent.mkdir(parents=True)
    python.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    python.chmod(0o755)
    (root / ".venv/installed").write_text(runpy.run_path(str(root / "scripts/run.py"))["hash_requirements"]())
    return root


@pytest.mark.parametrize(
    "pages",
    [["README.md"], pytest.param(["docs/your-data.md", "docs/results.md"], marks=pytest.mark.slow)],
    ids=["README", "manual"],
)
def test_commands(pages, working_directory, checkout):
    """Searches are limited to a few trials. Installing, the checks and the dashboard have tests of their own."""
    for line in (line for page in pages for block in read_code_blocks(page, "sh") for line in block.splitlines()):
        arguments = shlex.split(line, comments=True)
        if arguments[:3] == ["python3", "scripts/run.py", "search"]:
            subprocess.run([sys.executable, checkout / arguments[1], *arguments[2:], "--trials", "2"], check=True)
            assert list(working_directory.glob("runs/titanic-*/submission.csv"))
        elif arguments[:1] == ["tune-titanic"] and arguments[1] != "dashboard":
            run_cli(*arguments[1:], *(["--trials", 3] if arguments[1] == "search" else []))
    assert len((working_directory / "predictions.csv").read_text().splitlines()) == 101
    assert (working_directory / "churn.bundle").exists()


@pytest.mark.parametrize(
    ("page", "index"),
    [("README.md", 0), ("docs/results.md", 0), ("docs/search-spaces.md", 0)]
    + [("docs/learners.md", index) for index in range(3)],
)
def test_python_examples(page, index, working_directory, capsys):
    exec(read_code_blocks(page, "python")[index].replace("time=30", "trials=3"), {"__name__": "__main__"})
    assert "Ensemble:" in capsys.readouterr().out


def test_the_space_example_is_valid_and_every_parameter_is_described():
    (example,) = read_code_blocks("docs/search-spaces.md", "toml")
    assert parse_space(example, "the example").early_stopping.compute_milestones() == [1, 3, 9]
    text = (ROOT / "docs/search-spaces.md").read_text()
    assert [
        name
        for learner in BUILT_IN_LEARNERS
        for name in get_planner_class(learner).get_searchable_params()
        if f"`{name}`" not in text
    ] == []


def test_links_resolve_and_ci_runs_the_readme_command():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
    assert all("python3 scripts/run.py check" in (ROOT / name).read_text() for name in ("README.md", ".ci/run"))
