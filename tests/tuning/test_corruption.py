"""A run whose files are corrupt, partially written or read-only."""

import os
import shutil

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage

import tune_titanic
from tests.helpers import run_cli
from tune_titanic import UserError
from tune_titanic.datasets import titanic
from tune_titanic.storage.records import StopReason
from tune_titanic.utils.jit import get_cache_directory

FILE_CORRUPTIONS = {
    "missing": lambda data: None,
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "zeroed weights": lambda data: data[:-200] + bytes(200),
    "changed metadata": lambda data: data.replace(b"hidden", b"hiddem", 1),
}
JOURNAL_CORRUPTIONS = {
    "truncated line": lambda lines: b"".join(lines)[:-30],
    "lost half": lambda lines: b"".join(lines[: len(lines) // 2]),
    "tail of NULs": lambda lines: b"".join(lines[:5]) + lines[5][:40] + bytes(4096),
    "hole of NULs": lambda lines: b"".join(lines[:5]) + bytes(4096) + b"".join(lines[-3:]),
    "missing": lambda lines: None,
}


def overwrite_file(path, data):
    path.unlink() if data is None else path.write_bytes(data)


def find_top_member(run):
    weights = run.directory.read_member_weights()
    number = max(weights, key=weights.get)
    return number, run.path / f"trials/{number:05d}.safetensors"


@pytest.mark.parametrize("corruption", FILE_CORRUPTIONS)
def test_ensemble_excludes_a_corrupt_trial(corruption, customer_run, copy_of, tmp_path):
    run = copy_of(customer_run)
    number, path = find_top_member(run)
    overwrite_file(path, FILE_CORRUPTIONS[corruption](path.read_bytes()))
    for use in (run.load, lambda: run.export(tmp_path / "bundle")):
        with pytest.raises(UserError, match=f"trial {number} .*tune-titanic ensemble"):
            use()
    with pytest.warns(UserWarning, match=path.name):
        assert number not in [member.trial for member in run.ensemble().members]
    assert tuple(run.trials.loc[number, ["state", "reason"]]) == ("failed", StopReason.FILE_CORRUPT)


def test_commands_warn_about_corrupt_trials(customer_run, copy_of):
    run = copy_of(customer_run)
    number, path = find_top_member(run)
    path.write_bytes(b"torn")
    with pytest.warns(UserWarning, match=path.name):
        assert len(run.resume(trials=1, quiet=True).trials) == len(customer_run.trials) + 1
    assert number not in [member.trial for member in run.load().members]
    warning = run_cli("ensemble", run.path).stderr
    assert (warning.startswith("Warning: "), path.name in warning, warning.count("\n")) == (True, True, 1)


@pytest.mark.parametrize("corruption", JOURNAL_CORRUPTIONS)
def test_trials_are_recovered_from_a_corrupt_journal(corruption, customer_run, copy_of):
    run = copy_of(customer_run)
    complete = [record for record in run.directory.load_records() if record.state == "complete"]
    files = {path: path.read_bytes() for path in run.path.glob("trials/*")}
    overwrite_file(
        run.directory.journal,
        JOURNAL_CORRUPTIONS[corruption](run.directory.journal.read_bytes().splitlines(keepends=True)),
    )
    assert [record for record in run.directory.load_records() if record.state == "complete"] == complete
    trial_count = len(run.trials)
    run.ensemble()
    assert run.directory.read_member_weights() == customer_run.directory.read_member_weights()

    records = run.resume(trials=2, quiet=True).directory.load_records()
    assert [record.number for record in records] == list(range(trial_count + 2))
    assert all(path.read_bytes() == data for path, data in files.items())
    study = optuna.load_study(study_name=None, storage=JournalStorage(JournalFileBackend(str(run.directory.journal))))
    assert [trial.state.name.lower() for trial in study.trials] == [record.state for record in records]


def test_incomplete_run_directory_is_reused_unless_it_has_user_files(customer_run, tmp_path, quick_space):
    directory = tmp_path / "run"
    shutil.copytree(customer_run.directory.tables, directory / "tables")
    for name in ("space.toml", f".{'0' * 32}.part"):
        (directory / name).touch()
    options = {"space": quick_space, "trials": 1, "cutoff": 1, "out": directory, "quiet": True}
    with pytest.raises(UserError, match="already exists"):  # no search has ever locked it
        tune_titanic.search(**options)
    (directory / "writer.lock").touch()
    for user_file in (directory / "notes.txt", directory / "tables/mine.csv"):
        user_file.touch()
        with pytest.raises(UserError, match="already exists"):
            tune_titanic.search(**options)
        user_file.unlink()
    with pytest.raises(UserError, match="repeat that command"):
        tune_titanic.resume(directory)
    assert len(tune_titanic.search(**options).predict(titanic.TEST_PATH)) == 418


def test_a_read_only_run_and_kernel_cache(titanic_run, copy_of, mounted, tmp_path):
    run, env = copy_of(titanic_run), os.environ | {"NUMBA_CACHE_DIR": str(get_cache_directory().parent)}
    last = len(run.trials) - 1
    (run.path / f"trials/{last:05d}.safetensors").unlink(missing_ok=True)
    lines = run.directory.journal.read_bytes().splitlines(keepends=True)
    run.directory.journal.write_bytes(b"".join(line for line in lines if f'"trial_id":{last},'.encode() not in line))
    run.ensemble()
    prefix = mounted(" && ".join(f"mount --bind -o ro {path} {path}" for path in (run.path, get_cache_directory())))
    assert "interrupted" in run_cli("trials", run.path, prefix=prefix).stdout
    run_cli("export", run.path, "--out", tmp_path / "bundle", prefix=prefix)
    run_cli("predict", run.path, titanic.TEST_PATH, "--out", tmp_path / "out.csv", prefix=prefix, env=env)
    assert (tmp_path / "out.csv").read_text() == run.directory.submission.read_text()
