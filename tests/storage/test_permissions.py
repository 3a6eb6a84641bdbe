"""The modes of replaced files and of runs."""

import os
from types import SimpleNamespace

import pytest

from tests.helpers import make_house_table
from tune_titanic.storage.directory import RunDirectory
from tune_titanic.utils.files import make_directory, replace_atomically, write_bytes
from tune_titanic.utils.permissions import compute_umask


@pytest.fixture(autouse=True)
def _set_umask():
    original = os.umask(0o022)
    yield
    os.umask(original)


def get_mode(path):
    return path.stat().st_mode & 0o777


def list_modes(directory):
    return {get_mode(path) for path in (directory, *directory.rglob("*"))}


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664, 0o400, 0o755])
def test_replaced_file_keeps_its_mode(mode, tmp_path):
    write_bytes(path := tmp_path / "file", b"old")
    assert get_mode(path) == 0o644
    path.chmod(mode)
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(b"new")
        assert get_mode(temporary_path) == 0o600
    assert (get_mode(path), path.read_bytes()) == (mode, b"new")


@pytest.mark.parametrize(
    ("sources", "expected"),
    [
        ([], 0),
        ([(0o644, 2)], 0),
        ([(0o640, 1)], 0o007),
        ([(0o640, 2)], 0o077),
        ([(0o604, 1)], 0o077),
        ([(0o644, 1), (0o600, 1)], 0o077),
        ([(0o644, 1), None], 0o077),
    ],
)
def test_umask_admits_only_readers_of_every_source(sources, expected):
    stats = [source and SimpleNamespace(st_mode=source[0], st_gid=source[1]) for source in sources]
    assert compute_umask(stats, group_id=1) == expected


@pytest.mark.parametrize(("mode", "expected"), [(0o644, {0o755, 0o644}), (0o640, {0o750, 0o640})])
def test_later_files_of_a_run_follow_its_source(mode, expected, tmp_path):
    (source := tmp_path / "train.csv").touch(mode)
    with RunDirectory(tmp_path / "run").lock_for_creation([source.stat()]):
        pass
    run_directory = RunDirectory(tmp_path / "run")
    with run_directory.lock_for_writing():
        make_directory(run_directory.trials.directory)
        write_bytes(run_directory.trials.get_path(0), b"")
        run_directory.journal.touch()
    assert list_modes(run_directory.path) == expected


def test_run_in_existing_directory_is_as_private_as_its_test_file(search, tmp_path):
    make_house_table(200).to_csv(tmp_path / "train.csv", index=False)
    (tmp_path / "test.csv").touch(0o600)
    make_house_table(20).to_csv(tmp_path / "test.csv", index=False)
    (tmp_path / "run").mkdir()
    space = {"forest": {"rounds": 5}}
    run = search(tmp_path / "train.csv", "price", test=tmp_path / "test.csv", space=space, trials=1)
    assert list_modes(run.path) == {0o700, 0o600}
    run.directory.report.unlink()
    run.ensemble()
    assert list_modes(run.path) == {0o700, 0o600}
