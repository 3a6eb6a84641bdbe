import subprocess
import sys

import pytest
from typer.main import get_command

from tests.helpers import run_cli
from tune_titanic import UserError, __version__
from tune_titanic.cli.app import app
from tune_titanic.config import OPTIONS


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("search nowhere.csv", "no file nowhere.csv"),
        ("search --target Survivd", "Did you mean 'Survived'"),
        ("search --target Fare --task classification", "continuous"),
        ("search --target Fare --metric auc", "is for --task classification"),
        ("search --target Fare --threshold 0.3", "two classes"),
        ("search --target Fare --weights log-odds", "cannot have log-odds"),
        ("search --target Fare --space three-layer", "'cross-entropy'"),
        ("search --target Name --task regression", "not numbers"),
        ("search --target Pclass --threshold 0.3", "two classes"),
        ("search --threshold 30", "between 0 and 1"),
        ("search --positive 2", "no class for --positive"),
        ("search --order Age", "missing values"),
        ("search --order Fare --group Ticket", "not both"),
        ("search --folds 1", "--folds must be an integer >= 2, got 1"),
        ("search --folds 3 --validation x.csv", "not both"),
        ("search --space fcdn", "Did you mean 'fcdnn'"),
        ("search --space fcdnn --weights greedy", "same rows"),
        ("search --metric rmse", "'balanced_accuracy'"),
        ("search --time 0", "--time must be"),
        ("search --cutoff 20", "from 0 to 1"),
        ("search --detach", "--address"),
        ("search --group Ticket --validation x.csv", "not both"),
        ("search --trials 1 --trials=2", "--trials is given 2 times"),
        ("search --learner net", "Did you mean 'nets'"),
        ("search --learner mine.py:Model", "no file mine.py"),
        ("search --metric mine.py", "write mine.py:NAME"),
        ("trials .", "is not a run"),
        ("predict nothing x.csv --out y.csv", "no run or bundle"),
    ],
)
def test_invalid_arguments_print_one_line_and_write_no_files(arguments, message, tmp_path):
    result = run_cli(*arguments.split(), cwd=tmp_path, status=1)
    assert message in result.stderr
    assert result.stderr.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_every_option_is_repeatable_or_rejected_when_repeated():
    repeatable = set()
    for name, command in get_command(app).commands.items():
        positionals = ["x" for parameter in command.params if parameter.param_type_name == "argument"]
        for option in (parameter for parameter in command.params if parameter.param_type_name == "option"):
            flag = option.opts[0]
            arguments = [*positionals, *([flag, flag] if option.is_flag else [flag, "1", f"{flag}=2"])]
            if option.multiple:
                assert list(command.make_context(name, arguments).params[option.name]) == ["1", "2"]
                repeatable.add(flag)
            else:
                with pytest.raises(UserError, match=f"^{flag} is given 2 times"):
                    command.make_context(name, arguments)
    assert repeatable == {"--drop", "--categorical", "--numeric", "--text", "--id", "--learner"}


def test_option_value_that_looks_like_an_option_is_not_a_repetition():
    context = get_command(app).commands["search"].make_context("search", ["--target", "--target"])
    assert context.params["target"] == "--target"


def test_search_has_an_option_for_every_field_of_the_config():
    actual = {parameter.name for parameter in get_command(app).commands["search"].params}
    assert actual == set(OPTIONS) - {"cv", "started"}


@pytest.mark.parametrize("command", ["search", "resume", "trials", "ensemble", "predict", "export"])
def test_command_accepts_trust_code(command):
    assert ["--trust-code"] in [parameter.opts for parameter in get_command(app).commands[command].params]


def test_version_is_printed():
    assert run_cli("--version").stdout == f"tune-titanic {__version__}\n"


def test_light_commands_import_nothing_heavy(titanic_run):
    for arguments in (["--help"], ["trials", titanic_run.path]):
        command = [sys.executable, "-X", "importtime", "-m", "tune_titanic", *arguments]
        result = subprocess.run(command, capture_output=True, text=True, check=True)
        imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert "typer" in imported
        assert not imported & {"ray", "torch", "numba", "pandas", "optuna"}
