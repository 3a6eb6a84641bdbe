"""A stored document with an unknown key is rejected, because ignoring the key could change predictions silently."""

import json
import shutil
from functools import reduce
from operator import getitem

import pytest

import tune_titanic
from tests.helpers import ROOT
from tune_titanic import UserError
from tune_titanic.ensemble.bundle import compute_checksum
from tune_titanic.storage.directory import RunDirectory
from tune_titanic.utils.files import read_tensors, serialize_tensors

SAMPLE_DIRECTORY = ROOT / "tests/stored/format-2-number"
EXPECTED_MESSAGE = "is damaged.*unknown_key"


@pytest.fixture
def run_path(tmp_path):
    return shutil.copytree(SAMPLE_DIRECTORY / "run", tmp_path / "run")


def add_unknown_key(text, keys):
    document = json.loads(text)
    reduce(getitem, keys, document)["unknown_key"] = 1
    return json.dumps(document)


@pytest.mark.parametrize(
    "keys",
    [
        (),
        ("members", 0),
        ("members", 0, "architecture", "link"),
        ("members", 0, "architecture"),
        ("encoder",),
        ("encoder", "table_schema"),
        ("calibration",),
        ("calibration", "intervals"),
        ("encoder", "table_schema", "target", "scaling"),
    ],
    ids=str,
)
def test_unknown_key_in_bundle_is_rejected(keys, tmp_path):
    path = tune_titanic.Run(SAMPLE_DIRECTORY / "run").export(tmp_path / "model.bundle").path
    tensors, metadata = read_tensors(path)
    text = add_unknown_key(metadata["ensemble"], keys)
    metadata |= {"ensemble": text, "sha256": compute_checksum(text, tensors)}
    path.write_bytes(serialize_tensors(tensors, metadata))
    with pytest.raises(UserError, match=EXPECTED_MESSAGE):
        tune_titanic.load(path)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("run.json", ()),
        ("run.json", ("settings",)),
        ("ensemble.json", ()),
        ("ensemble.json", ("calibration",)),
        ("ensemble.json", ("scores", "rmse")),
        ("tables/description.json", ()),
        ("tables/description.json", ("splits", 0)),
    ],
    ids=str,
)
def test_unknown_key_in_run_document_is_rejected(name, keys, run_path):
    path = run_path / name
    path.write_text(add_unknown_key(path.read_text(), keys))
    with pytest.raises(UserError, match=EXPECTED_MESSAGE):
        tune_titanic.load(run_path)


def test_unknown_key_in_trial_record_is_rejected(run_path):
    run_directory = RunDirectory(run_path)
    journal = run_directory.journal.read_text()
    run_directory.journal.write_text(journal.replace('"record":{', '"record":{"unknown_key":1,'))
    with pytest.raises(UserError, match=EXPECTED_MESSAGE):
        run_directory.load_records()
