"""The report, in headless Chromium."""

import re
from itertools import pairwise

import numpy as np
import pandas as pd
from playwright.sync_api import expect

from tune_titanic.utils.formatting import format_score


def test_report_renders_every_plot_offline(titanic_run, page):
    page.goto(titanic_run.directory.report.as_uri())
    for plot in ("time", "errors", "loss", "accuracy", "confusion", "calibration", "importance", "imputed0"):
        expect(page.locator(f"#{plot} .cartesianlayer :is(.trace, .hm)").first).to_be_attached()
    expect(page.locator("#errors")).to_contain_text("cutoff 0.2")
    expect(page.locator("#scores")).to_contain_text(f"{titanic_run.scores['error'].expected:.4f}")
    expect(page.locator("#scores tr").last).to_contain_text(f"{342 / 891:.4f}")
    expect(page.locator("#members tr")).to_have_count(len(titanic_run.load().members) + 1)
    expect(page.locator("#excluded")).to_contain_text("PassengerId")
    expect(page.locator("#importance .ytick").first).to_contain_text("role")
    expect(page.locator("#command")).to_contain_text("tune-titanic search --trials 16 --seed 0")


def test_regression_report_and_dashboard_use_regression_metrics(house_run, page, start_dashboard):
    page.goto(house_run.directory.report.as_uri())
    for plot in ("time", "errors", "loss", "predicted", "residuals", "importance"):
        expect(page.locator(f"#{plot} .cartesianlayer .trace").first).to_be_attached()
    expect(page.locator("#scores")).to_contain_text(f"{house_run.scores['rmse'].expected:,.0f}")
    expect(page.locator("#importance .ytick").first).to_contain_text("area")
    assert not re.search("log loss|accuracy|class", page.locator("body").inner_text(), re.IGNORECASE)
    page.goto(start_dashboard(house_run.path) + "dashboard/studies/0")
    expect(page.locator(".js-plotly-plot .trace").first).to_be_attached()
    expect(page.locator("body")).to_contain_text("RMSE")


def test_report_and_overview_show_scores_for_known_ids(search, page, start_dashboard):
    rng = np.random.default_rng(0)
    users, price = rng.integers(200, size=1500), rng.normal(size=1500)
    rating = 2 * rng.normal(size=200)[users] + price
    run = search(pd.DataFrame({"user_id": users, "price": price, "rating": rating}), "rating", trials=1, folds=3)
    known_id_rmse = format_score(run.known_id_scores["rmse"].expected)
    page.goto(run.directory.report.as_uri())
    expect(page.locator("#scores tr", has_text="with known ids")).to_contain_text(known_id_rmse)
    expect(page.locator("#kinds tr", has_text="id effects")).to_contain_text("user_id")
    expect(page.locator("#excluded")).not_to_contain_text("user_id")
    page.goto(start_dashboard(run.path))
    expect(page.locator("#score")).to_contain_text(f"RMSE on new rows with known ids: {known_id_rmse}")


def test_column_and_class_names_are_escaped(customer_run, page):
    page.goto(customer_run.directory.report.as_uri())
    expect(page.locator("#importance")).to_contain_text("<script>alert(1)</script>")
    expect(page.locator("#imputed0")).to_contain_text("<script>alert(1)</script>")
    expect(page.locator("#excluded")).to_contain_text("<b>same</b>")
    assert page.locator("#confusion g.xtick").all_text_contents() == ["01", 'say "a, b"', "是"]


def test_run_renders_as_html_in_a_notebook(titanic_run, page):
    page.set_content(titanic_run._repr_html_())
    expect(page.locator("body")).to_contain_text("16 trials")
    expect(page.locator("td").nth(1)).to_contain_text("FCDNN(")


def test_plots_stack_vertically_in_a_narrow_viewport(titanic_run, page):
    page.goto(titanic_run.directory.report.as_uri())
    plots = page.locator(".js-plotly-plot .main-svg:first-child")
    heights = [plot.bounding_box()["height"] for plot in plots.all()]
    page.set_viewport_size({"width": 900, "height": 800})
    page.wait_for_function("[...document.querySelectorAll('.main-svg')].every(svg => svg.clientWidth > 800)")
    boxes = [plot.bounding_box() for plot in page.locator(".js-plotly-plot").all()]
    assert [box["height"] for box in boxes] == heights == [plot.bounding_box()["height"] for plot in plots.all()]
    assert all(above["y"] + above["height"] <= below["y"] for above, below in pairwise(boxes))


def test_confusion_matrix_labels_every_class_in_a_mobile_viewport(search, page):
    classes = [f"class number {number}" for number in range(7)]
    table = pd.DataFrame({"x": np.arange(210) % 7 + np.linspace(0, 1, 210), "y": classes * 30})
    page.goto(search(table, "y", trials=1).directory.report.as_uri())
    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function("document.documentElement.scrollWidth <= 390")
    for axis in "xy":
        labels = page.locator(f"#confusion .{axis}tick text")
        assert sorted(label.text_content() for label in labels.all() if label.is_visible()) == classes
