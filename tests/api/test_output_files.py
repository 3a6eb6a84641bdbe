"""The `out` argument of `predict` and `export`: formats, overwrite protection, streams and termination."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest

import tune_titanic
from tests.helpers import COMMAND, ROOT, wait_until
from tune_titanic import UserError
from tune_titanic.api.destination import resolve_export_format
from tune_titanic.api.loading import write_predictions
from tune_titanic.api.table_probe import has_model_columns
from tune_titanic.cli.termination import exit_on_termination
from tune_titanic.io.request import FileOptions

STORED = ROOT / "tests/stored/format-2-number"
ROWS = pd.read_csv(STORED / "rows.csv")
TRAINING_TABLE = ROWS.assign(price=range(len(ROWS)))
HEADER = b"house_id,price\n"


@pytest.fixture
def run(tmp_path, monkeypatch):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tune_titanic.Run("run")


def predict(out, model="bundle", overwrite=False):
    return write_predictions(model, "rows.csv", out, False, None, FileOptions(), overwrite)


def assert_refused(write, path, message):
    contents = Path(path).read_bytes()
    with pytest.raises(UserError, match=message):
        write(path)
    assert Path(path).read_bytes() == contents


@pytest.mark.parametrize(
    ("name", "format", "expected"),
    [
        ("m.ONNX", None, "onnx"),
        ("m.bundle", None, "bundle"),
        ("m.pt", None, "torch"),
        ("m.pth", "torch", "torch"),
        ("m.safetensors", None, "bundle"),
        ("m.safetensors", "torch", "torch"),
        ("s.toml", None, "space"),
        ("t.csv.gz", None, "oof"),
        ("t.xlsx", None, "oof"),
        ("model.v2", None, "bundle"),
        ("model", "onnx", "onnx"),
    ],
)
def test_suffix_decides_export_format(name, format, expected):
    assert resolve_export_format(Path(name), format) == expected


@pytest.mark.parametrize(
    ("name", "format", "message"),
    [
        ("m.onnx", "bundle", "`format='bundle'` contradicts `out='m.onnx'`"),
        ("m.bundle", "torch", "contradicts"),
        ("m.safetensors", "onnx", "bundle or torch"),
        ("t.csv", "space", "stands for oof"),
        ("m.onnx.gz", None, "only tables are compressed"),
        ("m.pkl", None, r"the \.pkl format"),
    ],
)
def test_contradictory_export_is_refused(name, format, message, run):
    with pytest.raises(UserError, match=message):
        run.export(name, format)
    assert not Path(name).exists()


def write_second_sheet(table, path):
    with pd.ExcelWriter(path) as writer:
        pd.DataFrame({"notes": ["x"]}).to_excel(writer, sheet_name="about")
        table.to_excel(writer, sheet_name="data", startrow=3)


TABLE_WRITERS = {
    "t.csv": lambda table, path: table.to_csv(path),
    "upper.csv": lambda table, path: table.rename(columns=str.upper).iloc[:, ::-1].to_csv(path, sep=";"),
    "titled.txt": lambda table, path: path.write_text("Sales\n\n" + table.to_csv(sep="|") + 'a|"\n'),
    "utf16.tsv": lambda table, path: table.to_csv(path, sep="\t", encoding="utf-16"),
    "cp1252.csv": lambda table, path: table.assign(street="Straße").to_csv(path, encoding="cp1252"),
    "long.csv.gz": lambda table, path: table.sample(5000, replace=True, random_state=0).to_csv(path),
    "t.csv.zip": lambda table, path: table.to_csv(path),
    "t.parquet": lambda table, path: table.set_index("area").to_parquet(path),
    "t.feather": lambda table, path: table.to_feather(path),
    "t.jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    "records.json": lambda table, path: table.to_json(path, orient="records", indent=2),
    "columns.json": lambda table, path: table.to_json(path),
    "t.xlsx": write_second_sheet,
    "t.dta": lambda table, path: table.to_stata(path),
    "arff.txt": lambda table, path: path.write_text(
        "@relation r\n"
        + "".join(f"@attribute {name} string\n" for name in table)
        + "@data\n"
        + table.to_csv(header=False, index=False)
    ),
}


@pytest.mark.parametrize("name", TABLE_WRITERS)
def test_training_table_is_protected_in_every_format(name, run, tmp_path):
    TABLE_WRITERS[name](TRAINING_TABLE, tmp_path / name)
    assert_refused(predict, name, "inputs and its target 'price'.*`overwrite=True`")
    TABLE_WRITERS[name](ROWS, tmp_path / name)
    assert not has_model_columns(tmp_path / name, run.tables.encoder.table_schema)


def test_headerless_training_table_is_recognized(run, tmp_path):
    schema, names = run.tables.encoder.table_schema, ["column1", "column2", "column3"]
    columns = [schema.columns[0].model_copy(update={"name": name}) for name in names[:2]]
    target = schema.target.model_copy(update={"name": names[2]})
    schema = schema.model_copy(update={"columns": columns, "target": target, "numbered": names})
    for text, expected in (("1,2,3\n", True), ("1,2\n", False), ("1,2,3,4\n", False), ("column3,low,high\n", False)):
        (tmp_path / "t.csv").write_text(text * 20)
        assert has_model_columns(tmp_path / "t.csv", schema) == expected


def test_overwrite_replaces_training_table(run):
    TRAINING_TABLE.to_csv("train.csv")
    Path("link").symlink_to("train.csv")
    assert_refused(run.export, "train.csv", "`overwrite=True`")
    assert_refused(run.export, "link", "`overwrite=True`")
    run.export("train.csv", overwrite=True)
    assert "ensemble" in pd.read_csv("train.csv")


@pytest.mark.parametrize("format", ["bundle", "torch", "onnx"])
def test_model_is_replaced_only_by_a_model(format, run):
    run.export("model", format)
    assert_refused(predict, "model", "is a model file")
    assert_refused(lambda out: run.export(out, "oof"), "model", "is a model file")
    run.export("model", max_nets=1)
    predict("model", overwrite=True)
    assert Path("model").read_bytes().startswith(HEADER)


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_files_of_any_run_are_protected(link, run):
    for index, path in enumerate(sorted(filter(Path.is_file, run.path.rglob("*")))):
        if link:
            link(path, path := Path(f"link{index}"))
        assert_refused(predict, path, "a file of the run")


def test_inputs_are_protected_despite_overwrite(run):
    os.link("rows.csv", "link.csv")
    os.link(run.directory.journal, "journal")
    for path in ("rows.csv", "link.csv", "bundle"):
        assert_refused(lambda out: predict(out, overwrite=True), path, "would overwrite an input")
    for path in ("run/run.json", "journal"):
        assert_refused(lambda out: predict(out, "run", overwrite=True), path, "would overwrite an input")
        assert_refused(lambda out: run.export(out, overwrite=True), path, "would overwrite an input")
    with Path("rows.csv").open("ab") as rows:
        assert_refused(predict, f"/dev/fd/{rows.fileno()}", "would overwrite an input")


def test_other_files_are_replaced(run):
    Path("notes.txt").write_text("The inputs " + " and ".join(f"`{name}`" for name in ROWS) + " predict `price`.")
    Path("binary").write_bytes(bytes(range(256)))
    Path("run.json").write_text('{"another": "program"}')
    Path("empty.xlsx").touch()
    run.export("oof.parquet")
    for path in ("notes.txt", "binary", "run.json", "empty.xlsx", "oof.parquet", "expected.csv", "run/mine.csv") * 2:
        assert predict(path) == len(ROWS)


@pytest.mark.parametrize("template", ["/dev/fd/{}", "/proc/self/fd/{}", "link"])
@pytest.mark.parametrize("mode", ["ab", "wb"])
def test_descriptor_keeps_earlier_and_later_lines(template, mode, run):
    with Path("log.csv").open(mode, buffering=0) as log:
        Path("link").symlink_to(f"/dev/fd/{log.fileno()}")
        log.write(b"before\n")
        predict(template.format(log.fileno()))
        log.write(b"after\n")
    predict("p.csv")
    assert Path("log.csv").read_bytes() == b"before\n" + Path("p.csv").read_bytes() + b"after\n"


def test_closed_descriptor_is_refused(run):
    with pytest.raises(UserError, match="descriptor 987, which is not open"):
        predict("/dev/fd/987")


@pytest.mark.parametrize("name", ["p.csv.gz", "p.parquet", "p.feather"])
def test_fifo_receives_the_same_bytes_as_a_file(name, run):
    os.mkfifo(name)
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(Path(name).read_bytes)
        predict(name)
    assert Path(name).is_fifo()
    Path(name).unlink()
    predict(name)
    assert received.result() == Path(name).read_bytes()


def test_standard_output_carries_only_the_table(run):
    Path("log.csv").write_bytes(b"before\n")
    with Path("log.csv").open("ab") as log:
        command = [*COMMAND, "export", "run", "--format", "oof", "--out", "-"]
        result = subprocess.run(command, stdout=log, stderr=subprocess.PIPE, check=True)
    assert Path("log.csv").read_bytes() == b"before\n" + run.export("oof.csv").path.read_bytes()
    assert result.stderr.startswith(b"Wrote -")


def test_broken_pipe_is_silent(run):
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [*COMMAND, "predict", "bundle", "rows.csv", "--out", "/dev/stdout"]
    result = subprocess.run(command, stdout=write_end, stderr=subprocess.PIPE)
    os.close(write_end)
    assert (result.returncode, result.stderr) == (128 + signal.SIGPIPE, b"")


def test_terminated_command_removes_its_temporary_file(run, tmp_path):
    code = (
        "import time; from tune_titanic.cli import app; from tune_titanic.utils import files;"
        "files.sync_path = lambda path: time.sleep(60); app.main()"
    )
    command = [sys.executable, "-c", code, "predict", "bundle", "rows.csv", "--out", "p.csv"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        wait_until(lambda: list(tmp_path.glob(".*.part")))
        process.terminate()
        assert (process.wait(30), process.stderr.read()) == (128 + signal.SIGTERM, b"")
    assert not [*tmp_path.glob(".*.part"), *tmp_path.glob("p.csv")]


def test_hangup_exits_unless_ignored_and_handler_is_restored():
    original = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with exit_on_termination():
            assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        assert signal.signal(signal.SIGHUP, signal.SIG_DFL) == signal.SIG_IGN
        with pytest.raises(SystemExit, match="129"), exit_on_termination():
            signal.raise_signal(signal.SIGHUP)
        assert signal.getsignal(signal.SIGHUP) == signal.SIG_DFL
    finally:
        signal.signal(signal.SIGHUP, original)
