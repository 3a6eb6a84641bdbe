"""Inconsistent stored indices and shapes are rejected before the kernel can read out of bounds."""

import json

import numpy as np
import pytest

import tune_titanic
from tune_titanic import UserError
from tune_titanic.ensemble.bundle import compute_checksum
from tune_titanic.utils.files import read_tensors, serialize_tensors

ARCHITECTURE = ("members", 0, "architecture")


def modify_value(document, path, change):
    *parents, last_key = path
    for key in parents:
        document = document[key]
    document[last_key] = change(document[last_key])


@pytest.mark.parametrize(
    ("path", "change"),
    [
        ((*ARCHITECTURE, "source", 0), lambda _: 10**6),
        ((*ARCHITECTURE, "source", 0), lambda _: -5),
        ((*ARCHITECTURE, "source"), lambda source: [*source, 0]),
        ((*ARCHITECTURE, "category_codes"), lambda codes: codes[:-1]),
        ((*ARCHITECTURE, "plain_input_count"), lambda _: -1),
        ((*ARCHITECTURE, "hidden"), lambda hidden: [width + 8 for width in hidden]),
        ((*ARCHITECTURE, "output_count"), lambda count: count + 1),
        (("members", 0, "learner"), lambda _: "os"),
        (("members", 0, "weight"), lambda weight: weight + 1),
        (("members",), lambda _: []),
        (("encoder", "features"), lambda features: features[:3]),
        (("encoder", "features", 0, "column"), lambda _: "nowhere"),
        (("encoder", "table_schema", "target", "classes"), lambda classes: classes[:2]),
        (("calibration", "decision_weights"), lambda weights: weights[:1]),
        ("members.0.all.layers.0.weight", lambda value: value[:, :, :1]),
        ("members.0.all.layers.0.bias", lambda value: value[:1]),
    ],
)
def test_inconsistent_bundle_is_rejected(path, change, customer_run, tmp_path):
    file = customer_run.export(tmp_path / "b").path
    tensors, metadata = read_tensors(file)
    description = json.loads(metadata["ensemble"])
    modify_value(*((tensors, [path]) if isinstance(path, str) else (description, path)), change)
    tensors, text = {name: np.ascontiguousarray(value) for name, value in tensors.items()}, json.dumps(description)
    file.write_bytes(
        serialize_tensors(tensors, metadata | {"ensemble": text, "sha256": compute_checksum(text, tensors)})
    )
    with pytest.raises(UserError, match="is damaged"):
        tune_titanic.load(file, trust_code=True)  # An unknown learner name counts as user code.


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("x", lambda x: x[..., :-2]),
        ("x", lambda x: x[:, :-2]),
        ("x", lambda x: x[:1]),
        ("x", lambda x: x.astype(np.float16)),
        ("y", lambda y: y + 40),
        ("y", lambda y: y[:-1]),
        ("row_weights", lambda weights: weights[:9]),
        ("roles", lambda roles: np.pad(roles, ((0, 0), (0, 5)), constant_values=1)),
        ("roles", lambda roles: roles * 0),
        ("groups", lambda groups: groups - 3),
        ("test_x", lambda x: x[:, :3]),
    ],
)
def test_inconsistent_run_tables_are_rejected(name, change, customer_run, copy_of):
    path = copy_of(customer_run).path
    np.save(path / f"tables/{name}.npy", np.ascontiguousarray(change(np.load(path / f"tables/{name}.npy"))))
    for command in (tune_titanic.Run(path).ensemble, lambda: tune_titanic.resume(path, trials=1, quiet=True)):
        with pytest.raises(UserError, match="is damaged"):
            command()


def test_trial_file_of_another_run_is_rejected(customer_run, titanic_run, copy_of):
    run = copy_of(titanic_run)
    completed = (record.number for record in customer_run.directory.load_records() if record.state == "complete")
    number = next(number for number in completed if number in run.directory.read_member_weights())
    run.directory.trials.get_path(number).write_bytes(customer_run.directory.trials.get_path(number).read_bytes())
    with pytest.raises(UserError, match="is damaged"):
        run.load()
