"""The dashboard, in headless Chromium."""

import re
import shutil
from importlib.resources import files
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from playwright.sync_api import expect

from tests.helpers import ROOT, read_trial_records, start_cli, wait_until
from tune_titanic.storage.directory import RunDirectory


def get_traces(page, plot):
    data = page.evaluate(f"document.getElementById('{plot}').data ?? []")
    return {trace["name"]: trace for trace in data if "name" in trace}


def get_column_cells(page, name):
    rows = page.evaluate(
        "[...document.querySelectorAll('#trials tr')].map(row => [...row.cells].map(cell => cell.innerText))"
    )
    column_index = next(index for index, heading in enumerate(rows[0]) if heading.startswith(name))
    return [row[column_index] for row in rows[1:]]


def test_runs_page_lists_and_links_every_run_in_a_directory(titanic_run, house_run, tmp_path, page, start_dashboard):
    names = {"<b>first é?#": titanic_run.path, "houses": house_run.path, "old": ROOT / "tests/stored/format-1/run"}
    for name, path in names.items():
        shutil.copytree(path, tmp_path / name)
    (tmp_path / "truncated").mkdir()
    (tmp_path / "truncated/tables").mkdir()
    (tmp_path / "truncated/run.json").write_text("{")
    page.goto(url := start_dashboard(tmp_path))
    expect(page.locator("#runs a")).to_have_text([*names])
    expect(page.locator("#runs tr").nth(1)).to_contain_text(f"error {titanic_run.scores['error'].expected:.4f}")
    expect(page.locator("#runs tr").last).to_contain_text("is damaged")
    shutil.copytree(titanic_run.path, tmp_path / "a later one")
    expect(page.locator("#compared0 .legendtext")).to_have_text(["<b>first é?#", "a later one"])
    expect(page.locator("#compared1 .legendtext")).to_have_text(["houses"])
    for name in names:
        page.goto(url)
        page.get_by_role("link", name=name).click()
        expect(page.locator("h1")).to_have_text(name)
        page.get_by_role("link", name="Ensemble report").click()
        expect(page.locator("#scores")).to_contain_text("expected on new rows")
    page.goto(url + "dashboard")
    for name in names:
        expect(page.locator("body")).to_contain_text(name)


def test_trial_table_sorts_and_shows_the_selected_trials_curve(titanic_run, page, start_dashboard):
    page.goto(start_dashboard(titanic_run.path))
    page.get_by_role("link", name="Trial table").click()
    expect(page.locator("#trials tr").nth(1)).to_be_in_viewport()
    page.get_by_role("link", name="error").click()
    expect(page.locator("#trials th").nth(5)).to_contain_text("▲")
    assert get_column_cells(page, "error") == [f"{error:.4f}" for error in sorted(titanic_run.trials.error)]
    for record in read_trial_records(titanic_run.path, "complete")[:3]:
        page.get_by_role("link", name=str(record.number), exact=True).click()
        expect(page.locator("h2")).to_contain_text(f"Trial {record.number}:")
        expect(page.locator("#curve .legendtext")).to_have_text(["training", "validation", "kept"])
        plot_traces = get_traces(page, "curve")
        assert plot_traces["validation"]["y"] == [point[3] for point in record.curve]
        assert plot_traces["kept"]["x"] == [pytest.approx(record.scores["kept_epoch"], rel=1e-4)]


def test_optuna_dashboard_is_linked_and_served_unmodified(titanic_run, page, start_dashboard):
    page.goto(start_dashboard(titanic_run.path))
    with page.expect_response(re.compile(r"/api/studies/0(\?|$)")) as study_response:
        page.get_by_role("link", name="Optuna's plots").click()
    trials = study_response.value.json()["trials"]
    expect(page.locator("body")).to_contain_text(titanic_run.path.name)
    expect(page.locator(".js-plotly-plot .trace").first).to_be_attached()
    assert page.request.get(page.url).body() == (files("optuna_dashboard") / "index.html").read_bytes()
    assert len(trials) == len(titanic_run.trials)
    pruned = read_trial_records(titanic_run.path, "pruned")
    assert pruned
    for record in pruned:
        assert trials[record.number]["values"] == [pytest.approx(record.rung_losses[-1], rel=1e-4)]
        assert trials[record.number]["intermediate_values"]


def test_every_page_follows_a_running_search(tmp_path, page, start_dashboard):
    url, run = start_dashboard(tmp_path), tmp_path / "run"
    page.goto(url)
    search = start_cli("search", "--time", "inf", "--cpus", 1, "--out", run)
    try:
        page.get_by_role("link", name="run", exact=True).click()
        tabs = [page.context.new_page() for _ in range(2)]
        for tab, name in zip(tabs, ("trials", "report"), strict=True):
            tab.goto(page.url + name)
        for tab, selector in ((page, "#score"), (tabs[1], "#scores")):
            expect(tab.locator(selector)).to_contain_text("og loss")
            expect(tab.locator(selector)).not_to_have_text(tab.locator(selector).text_content())
            wait_until(lambda: len(get_traces(tab, "time").get("ensemble", {"x": []})["x"]) > 1)  # noqa: B023
    finally:
        search.terminate()
    assert search.wait(60) == 0
    expect(page.locator("#state")).to_contain_text("Finished")
    weights = RunDirectory(run).read_member_weights()
    expected_weights = [f"{weights.get(record.number, 0):.4f}" for record in read_trial_records(run)]
    wait_until(lambda: get_column_cells(tabs[0], "weight") == expected_weights, 30)


def test_missing_ensemble_is_attributed_to_missing_trials_and_not_the_cutoff(
    titanic_run, copy_of, page, start_dashboard
):
    directory = copy_of(titanic_run).directory
    shutil.rmtree(directory.trials.directory)
    for path in (directory.journal, directory.ensemble, directory.report):
        path.unlink()
    with directory.lock_for_writing():
        url = start_dashboard(directory.path)
        for name in ("", "report"):
            page.goto(url + name)
            expect(page.locator("#no-ensemble")).to_have_text("There is no ensemble yet: no trial has completed.")


def test_dashboard_is_read_only_and_rejects_other_host_headers(titanic_run, start_dashboard):
    def read_files():
        return {path: path.read_bytes() for path in titanic_run.path.rglob("*") if path.is_file()}

    before, url, opener = read_files(), start_dashboard(titanic_run.path), build_opener(ProxyHandler({}))
    for page in ("api/studies/0", "dashboard", "", "trials", "report"):
        assert opener.open(url + page).status == 200
    for request in (
        Request(url + "api/studies/0", method="DELETE"),
        Request(url + "report", headers={"Host": "evil.example"}),
    ):
        with pytest.raises(HTTPError, match="403"):
            opener.open(request)
    assert read_files() == before
