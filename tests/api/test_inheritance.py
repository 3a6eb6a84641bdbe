"""Which of an earlier run's options a search inherits."""

import json
import shutil

import pytest
from sklearn.model_selection import KFold

from tests.helpers import ROOT, make_customer_table
from tune_titanic import UserError
from tune_titanic.api.checks import validate_config
from tune_titanic.api.new_run import prepare_new_run
from tune_titanic.config import SearchConfig, convert_parameters_to_flags
from tune_titanic.storage.directory import RunDirectory

TABLE = make_customer_table(120).assign(plan=["a", "b"] * 60, weight=2.0)


@pytest.fixture
def source_run(tmp_path):
    """A run of format 2, with the target `plan` and a threshold."""
    return RunDirectory(shutil.copytree(ROOT / "tests/stored/format-2-classes/run", tmp_path / "run"))


def update_stored_settings(directory, **values):
    stored = json.loads(directory.manifest.read_text())
    stored["settings"] |= values
    directory.manifest.write_text(json.dumps(stored))


@pytest.fixture
def prepare_from_run(source_run):
    """Prepare a search from `source_run`, as if its command had `arguments`."""

    def prepare_search(arguments, table=TABLE, **options):
        update_stored_settings(source_run, command=f"tune-titanic search t.csv {arguments}")
        return prepare_new_run(validate_config(SearchConfig(table, from_run=source_run.path, **options)), lambda: 1)

    return prepare_search


def test_migration_derives_the_config_from_the_command(source_run):
    arguments = "'my t.csv' --no-header --drop --id --drop b --time inf --cutoff 0.5 --folds 3 --positive 1 --from old"
    update_stored_settings(source_run, command=f"tune-titanic search {arguments}")
    expected = {"train": "my t.csv", "no_header": True, "drop": ["--id", "b"], "time": "inf", "cutoff": 0.5}
    assert source_run.settings.config == expected | {"folds": 3, "positive": "1", "from_run": "old"}


def test_stored_config_takes_precedence_over_the_command(source_run, prepare_from_run):
    update_stored_settings(source_run, config={"drop": ["region"]})
    assert prepare_from_run("--drop shop").settings.config["drop"] == ["region"]


@pytest.mark.parametrize(
    "values", [{"unknown": 1}, {"config": {"unknown": 1}}, {"config": {"folds": "many"}}, {"config": {"drop": "a"}}]
)
def test_unknown_keys_and_invalid_values_in_settings_are_rejected(values, source_run):
    update_stored_settings(source_run, **values)
    with pytest.raises(UserError, match="damaged"):
        source_run.require_trust()


def test_explicit_cv_replaces_inherited_folds(prepare_from_run):
    new_run = prepare_from_run("--folds 3", cv=KFold(4))
    assert (len(new_run.prepared.dataset.plan.fixed), "folds" in new_run.settings.config) == (4, False)


def test_stored_cv_is_skipped_with_a_note(source_run, prepare_from_run):
    update_stored_settings(source_run, config={"cv": "KFold"})
    assert any("inherited `cv`" in note for note in prepare_from_run("").notes)


@pytest.mark.parametrize("option", ["--drop", "--categorical", "--numeric", "--text", "--id"])
def test_inherited_column_is_skipped_if_missing(option, prepare_from_run):
    new_run = prepare_from_run(f"{option} gone --drop region")
    assert "gone" not in new_run.settings.command
    assert "--drop region" in new_run.settings.command


@pytest.mark.parametrize("option", ["--row-weights", "--group", "--order"])
def test_missing_role_column_is_skipped_with_a_note(option, prepare_from_run):
    new_run = prepare_from_run(f"{option} gone")
    assert option not in new_run.settings.command
    expected_note = f"Skipped the inherited {option} 'gone': the table has no such column."
    assert expected_note in map(convert_parameters_to_flags, new_run.notes)


def test_estimator_columns_are_skipped_silently(prepare_from_run):
    new_run = prepare_from_run("--row-weights '(sample_weight)' --group '(group)'")
    assert not any("Skipped" in note for note in new_run.notes)
    assert "(" not in new_run.settings.command


def test_applicable_options_are_inherited(prepare_from_run):
    settings = prepare_from_run("--row-weights weight --group shop --positive a --folds 3").settings
    assert all(
        text in settings.command for text in ("--row-weights weight", "--group shop", "--positive a", "--folds 3")
    )
    assert settings.threshold == 0.3


def test_option_that_names_the_new_target_is_skipped(prepare_from_run):
    command = prepare_from_run("--group region", target="region").settings.command
    assert "--target region" in command
    assert "--group" not in command


@pytest.mark.parametrize(("arguments", "labels"), [("--positive a", ["x", "y"] * 60), ("", ["a", "b", "c"] * 40)])
def test_options_about_other_classes_are_skipped(arguments, labels, prepare_from_run):
    settings = prepare_from_run(arguments, TABLE.assign(plan=labels)).settings
    assert settings.threshold is None
    assert "--positive" not in settings.command


@pytest.mark.parametrize("options", [{"drop": ("gone",)}, {"row_weights": "gone"}, {"positive": "gone"}])
def test_explicit_option_still_raises(options, prepare_from_run):
    with pytest.raises(UserError, match="gone"):
        prepare_from_run("--drop gone --positive a", **options)
