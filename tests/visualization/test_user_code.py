"""The dashboard and the report of a run with a user's learners and metric, in headless Chromium."""

import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from optuna.distributions import FloatDistribution
from playwright.sync_api import expect
from sklearn.linear_model import Ridge

import tune_titanic
from tests.helpers import make_house_table, read_trial_records
from tune_titanic.ensemble.manifest import read_manifest
from tune_titanic.storage.directory import RunDirectory
from tune_titanic.utils.formatting import format_score

EXCEPTION_TEXT = "<script>alert(1)</script> raised on purpose"


class Marker:
    """Creates the file `path` when it is unpickled, or when `create_file` is called."""

    def __init__(self, path):
        self.path = path

    def create_file(self):
        Path(self.path).touch()

    def __setstate__(self, state):
        vars(self).update(state)
        self.create_file()


class MarkingLearner(tune_titanic.Learner):
    def __init__(self, name, marker):
        super().__init__({"alpha": FloatDistribution(0.01, 1e3, log=True)}, name=name)
        self.marker = marker

    def fit(self, data, params):
        self.marker.create_file()
        if self.name == "broken":
            raise ZeroDivisionError(EXCEPTION_TEXT)
        return Ridge(**params).fit(data.x, data.y)

    def predict(self, model, x):
        self.marker.create_file()
        return model.predict(x)


@pytest.fixture(scope="module")
def marker_path(tmp_path_factory):
    return tmp_path_factory.mktemp("marker") / "executed"


@pytest.fixture(scope="module")
def user_run(tmp_path_factory, marker_path):
    marker = Marker(str(marker_path))

    def compute_cost(y_true, y_pred):
        """Undefined for constant predictions, as a correlation is, and therefore for the report's baseline."""
        marker.create_file()
        return np.mean(np.where(y_pred < y_true, 9, 1) * np.abs(y_true - y_pred)) if np.ptp(y_pred) else np.nan

    return tune_titanic.search(
        make_house_table(300),
        "price",
        learners=[MarkingLearner("linear", marker), MarkingLearner("broken", marker)],
        metric=tune_titanic.Metric(compute_cost),
        trials=6,
        folds=3,
        cpus=1,
        out=tmp_path_factory.mktemp("user") / "run",
        quiet=True,
    )


def test_report_file_shows_the_learner_the_metric_and_the_traceback(user_run, page):
    page.goto(user_run.directory.report.as_uri())
    expect(page.locator("#scores th").nth(1)).to_have_text("compute_cost")
    expect(page.locator("#scores td").nth(1)).to_contain_text(format_score(user_run.scores["compute_cost"].expected))
    expect(page.locator("#scores tr").last.locator("td").nth(1)).to_have_text("–")  # noqa: RUF001
    expect(page.locator("#members")).to_contain_text("linear")
    expect(page.locator("#exceptions pre")).to_contain_text(EXCEPTION_TEXT)
    expect(page.locator("#importance .ytick").first).to_contain_text("area")
    expect(page.locator("#command")).to_contain_text("--trust-code")


@pytest.mark.parametrize("state", ["finished", "stopped", "searching"])
def test_dashboard_shows_every_page_without_running_stored_code(
    state, user_run, marker_path, tmp_path, page, start_dashboard
):
    directory = RunDirectory(shutil.copytree(user_run.path, tmp_path / "run"))
    manifest, best, *others = (
        read_manifest(directory),
        *sorted(read_trial_records(directory.path, "complete"), key=lambda record: record.objective),
    )
    if state != "finished":  # An unfinished search stores no scores. Reselection would not choose this member alone.
        manifest = manifest.model_copy(update={"scores": {}, "members": {others[-1].number: 1.0}})
        directory.ensemble.write_text(manifest.model_dump_json(by_alias=True))
    failed = read_trial_records(directory.path, "failed")[0]
    best_cost = format_score(best.scores["compute_cost"])
    marker_path.unlink(missing_ok=True)

    with directory.lock_for_writing() if state == "searching" else nullcontext():
        page.goto(start_dashboard(tmp_path))
        expect(page.locator("#runs tr").last).to_contain_text(state)
        expect(page.locator("#runs tr").last).to_contain_text("compute_cost")

        page.get_by_role("link", name="run", exact=True).click()
        expect(page.locator("#score")).to_contain_text("compute_cost")
        expect(page.locator("#errors")).to_contain_text("validation compute_cost")
        expect(page.locator("#exceptions pre")).to_contain_text(EXCEPTION_TEXT)

        page.get_by_role("link", name="Trial table").click()
        expect(page.locator("#trials tr").nth(best.number + 1)).to_contain_text(best_cost)
        page.get_by_role("link", name=str(best.number), exact=True).click()
        expect(page.locator("#trial-state")).to_contain_text("learner linear")
        expect(page.locator("#curve .trace").first).to_be_attached()
        page.get_by_role("link", name=str(failed.number), exact=True).click()
        expect(page.locator("#trial-state")).to_contain_text("learner broken")
        expect(page.locator("#traceback")).to_contain_text(EXCEPTION_TEXT)

        page.get_by_role("link", name="Ensemble report").click()
        members = sorted(manifest.members, key=lambda number: -manifest.members[number])
        expect(page.locator("#members td:first-child")).to_have_text([*map(str, members)])
        expect(page.locator("#scores tr", has_text="Best single trial")).to_contain_text(best_cost)
        expect(page.locator("#scores .highlight")).to_have_count(int(state == "finished"))
        expect(page.locator("#untrusted-metric")).to_be_visible()

        page.get_by_role("link", name="Optuna's plots").click()
        expect(page.locator(".js-plotly-plot .trace").first).to_be_attached()
        expect(page.locator("body")).to_contain_text("compute_cost")
    assert not marker_path.exists()

    tune_titanic.load(directory.path, trust_code=True).predict(make_house_table(5))
    assert marker_path.exists()
