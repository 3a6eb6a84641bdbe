"""A numeric target's scales, and its intervals."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tune_titanic.tasks.regression import Regression
from tune_titanic.tasks.scaling import fit_scaling
from tune_titanic.tasks.task import Calibration
from tune_titanic.utils.arrays import Labels

SHAPES = {
    "normal": lambda rng, size: rng.normal(size=size),
    "skewed": lambda rng, size: rng.lognormal(0, 2, size),
    "skewed to the left": lambda rng, size: -rng.lognormal(0, 1, size),
    "mostly zero": lambda rng, size: np.r_[np.zeros(size - size // 10), rng.lognormal(0, 1, size // 10)],
    "two values": lambda rng, size: np.arange(size) % 2.0,
    "one outlier": lambda rng, size: np.r_[np.ones(size - 1), 2],
    "far from zero": lambda rng, size: 1e9 + rng.normal(size=size),
}


@settings(max_examples=120)
@given(
    st.sampled_from(list(SHAPES)),
    st.integers(10, 400),
    st.integers(-100, 100),
    st.sampled_from(["plain", "compressed"]),
)
def test_link_round_trips_targets(shape, row_count, exponent, scale):
    y = SHAPES[shape](np.random.default_rng(row_count), row_count) * 10.0**exponent
    task = Regression(scaling=fit_scaling(y))
    link = task.create_link(scale)
    targets = link.encode_targets(y)
    values = task.decode_predictions(link.to_predictions(np.stack([targets, targets * 0], axis=1)), Calibration())
    np.testing.assert_allclose(values, y, rtol=0, atol=1e-5 * np.ptp(y))
    assert np.median(np.abs(targets)) < 2


def test_outliers_do_not_move_the_scale():
    y = np.random.default_rng(0).normal(50, 5, 1000)
    clean, with_outliers = fit_scaling(y), fit_scaling(np.r_[y, [99999.0] * 30, -1e7])
    assert (with_outliers.center, with_outliers.unit) == pytest.approx((clean.center, clean.unit), rel=0.01)


def test_clipping_bounds_are_point_masses_or_zero_but_not_observed_extremes():
    y = np.random.default_rng(0).uniform(1, 120, 1000)
    assert (fit_scaling(y.clip(max=100)).high, fit_scaling(y).low) == (100, 0)
    assert fit_scaling(y).high > 200


@pytest.mark.parametrize("coverage", [0.5, 0.9, 0.98])
def test_intervals_cover_low_and_high_variance_rows_equally(coverage):
    rng = np.random.default_rng(0)
    mean, spread = rng.normal(size=20_000), rng.choice([0.1, 0.6], 20_000)
    y = mean + spread * (rng.gamma(4, 0.5, 20_000) - 2)
    task = Regression(scaling=fit_scaling(y))
    standard = task.scaling.to_standard(mean)
    predictions = np.stack([standard, 0.3 * spread, standard**2], axis=1)
    calibration = task.fit_calibration(predictions[:5000], Labels.create_unweighted(y[:5000]), 1)
    low, high = task.compute_interval_bounds(predictions, calibration, coverage).T
    for rows in (spread < 0.5, spread > 0.5):
        assert np.mean(((low <= y) & (y <= high))[rows]) == pytest.approx(coverage, abs=0.04)


def make_zero_heavy_target(rng, risk):
    return (rng.random(len(risk)) < risk) * rng.lognormal(8, 1, len(risk)), risk * np.exp(8.5)


def make_skewed_target(rng, risk):
    return 100 * risk * rng.lognormal(0, 1, len(risk)), 100 * risk * np.exp(0.5)


def make_mixed_scale_target(rng, risk):
    mean = np.where(risk > 0.485, 5000, 50) * (1 + risk / 10)
    return mean * (1 + 0.15 * rng.normal(size=len(risk))), mean


@pytest.mark.parametrize("make_target", [make_zero_heavy_target, make_skewed_target, make_mixed_scale_target])
def test_interval_coverage_holds_per_prediction_decile(make_target):
    rng = np.random.default_rng(0)
    y, mean = make_target(rng, rng.uniform(0.001, 0.5, 40_000))
    task = Regression(scaling=fit_scaling(y))
    standard = task.scaling.to_standard(mean)
    predictions = np.stack([standard, 0 * standard, standard**2], axis=1)
    low, high = task.compute_interval_bounds(
        predictions, task.fit_calibration(predictions[:8000], Labels.create_unweighted(y[:8000]), 1), 0.9
    ).T
    covered = (low <= y) & (y <= high)
    assert ((low < mean) & (mean < high)).all()
    for rows in [*np.array_split(np.argsort(mean), 10), np.argsort(mean)[-1000:]]:
        assert 0.86 < covered[rows].mean() < (1 if make_target is make_zero_heavy_target else 0.94)


def test_intervals_widen_beyond_the_extreme_validation_residuals():
    rng, coverages = np.random.default_rng(0), []
    for y in rng.normal(size=(30, 2040)):
        task = Regression(scaling=fit_scaling(y))
        predictions = task.predict_baseline(Labels.create_unweighted(y))
        calibration = task.fit_calibration(predictions[:40], Labels.create_unweighted(y[:40]), 1)
        bounds = [
            task.compute_interval_bounds(predictions, calibration, coverage).T for coverage in (0.9, 0.99, 0.9999)
        ]
        coverages.append([np.mean((low <= y) & (y <= high)) for low, high in bounds])
    np.testing.assert_allclose(np.mean(coverages, axis=0), [0.9, 0.99, 0.9999], atol=0.02)


@pytest.mark.parametrize("scale", ["plain", "compressed", "robust"])
@pytest.mark.parametrize("shape", ["skewed", "mostly zero", "skewed to the left"])
def test_output_correction_makes_predictions_sum_to_label_total(shape, scale):
    y = SHAPES[shape](np.random.default_rng(0), 5000)
    task = Regression(scaling=fit_scaling(y))
    link, outputs = task.create_link(scale), np.zeros((len(y), 2), np.float32)
    offsets = task.fit_correction(outputs, link, Labels.create_unweighted(y)).offsets
    assert task.decode_predictions(link.to_predictions(outputs + offsets), Calibration()).sum() == pytest.approx(
        y.sum(), rel=0.02
    )


def test_rare_large_values_count_in_full_in_the_selection_loss():
    rng = np.random.default_rng(0)
    labels = Labels.create_unweighted(np.where(rng.random(2000) < 0.005, -5000, 100) + rng.normal(0, 10, 2000))
    task = Regression(scaling=fit_scaling(labels.y))
    assert task.compute_loss(task.predict_baseline(labels), labels) == pytest.approx(labels.y.std(), rel=1e-4)
