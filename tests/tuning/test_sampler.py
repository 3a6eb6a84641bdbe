"""The sampler on a real Optuna study, with synthetic results instead of training."""

import math
import warnings

import numpy as np
import optuna
import pytest

from tune_titanic.ensemble.weighting import Candidates
from tune_titanic.storage.records import StopReason, TrialRecord
from tune_titanic.storage.study import Study
from tune_titanic.tasks.classification import Classification
from tune_titanic.tuning.contributions import EnsembleContribution, compute_contributions
from tune_titanic.tuning.optuna_calls import StepAlignedTrial, create_memory_study, create_tpe_sampler
from tune_titanic.tuning.sampler import Sampler
from tune_titanic.tuning.spaces.files import parse_space
from tune_titanic.utils.arrays import Labels

SPACE = "[parameters]\nlearning_rate = {low = 1e-9, high = 1, log = true}\n"


@pytest.fixture
def sample_rates(tmp_path):
    """Return a function that samples learning rates, whose optimum is 0.01. Calls with one `name` share a study."""
    runs = {}

    def run_sampler(trial_count, name="run", seed=0, text="", state="complete", reason="", gains=None):
        records = runs.setdefault(name, [])
        study = Study(tmp_path / name, records, "loss")
        sampler, rates = Sampler(parse_space(text + SPACE, "space"), seed, records, study.get_trial, gains), []
        for number in range(len(records), len(records) + trial_count):
            (_, sampled), trial, *_ = sampler.propose_trial(number)
            record = TrialRecord(number, 0, sampled, 1, "net")
            study.start_trial(record, trial.params, trial.distributions)
            record.state, record.reason = state, reason
            record.loss = abs(math.log10(sampled["learning_rate"]) + 2)
            study.update_trial(record)
            records.append(record)
            sampler.record_result(record)
            rates.append(sampled["learning_rate"])
        return rates

    return run_sampler


def count_good_rates(rates):
    """Count the rates near the optimum. A random rate is near it with probability 2/9."""
    return sum(1e-3 < rate < 1e-1 for rate in rates)


def test_samples_are_determined_by_the_seed(sample_rates):
    assert sample_rates(15, "a") == sample_rates(15, "b") != sample_rates(15, "c", seed=1)


def test_starting_trials_come_first(sample_rates):
    rates = sample_rates(3, text="start = [{learning_rate = 0.5}, {learning_rate = 0.25}]\n")
    assert rates[:2] == [0.5, 0.25]
    assert rates[2] not in rates[:2]


def test_tpe_learns_and_random_does_not(sample_rates):
    assert (
        count_good_rates(sample_rates(70)[30:])
        > 20
        > count_good_rates(sample_rates(70, "random", text='sampler = "random"\n')[30:])
    )


def test_a_new_sampler_remembers_the_run_and_repeats_nothing(sample_rates):
    first, later = sample_rates(35), sample_rates(20)
    assert count_good_rates(later[:10]) >= 4
    assert count_good_rates(later) >= 10
    assert not set(first) & set(later)


def test_interrupted_trials_do_not_inform_tpe(sample_rates):
    random_rates = sample_rates(20, "random", text='sampler = "random"\n')
    for reason in (StopReason.OUT_OF_TIME, StopReason.INTERRUPTED, StopReason.FILE_CORRUPT):
        assert sample_rates(20, reason, state="pruned", reason=reason) == random_rates
    assert sample_rates(20, state="pruned", reason=StopReason.EARLY_STOPPING) != random_rates


def test_tpe_optimizes_gains_instead_of_the_loss(sample_rates):
    def estimate_gains(complete):
        rates = {record.number: record.hyperparameters["learning_rate"] for record in complete}
        return {number: EnsembleContribution(-abs(math.log10(rate) + 7), 0) for number, rate in rates.items()}

    assert sum(1e-8 < rate < 1e-6 for rate in sample_rates(70, gains=estimate_gains)[30:]) > 20


def test_gain_rewards_independent_errors_and_low_cost():
    rng = np.random.default_rng(0)
    truth, first, second = rng.normal(size=(3, 5000))
    labels, task = (
        Labels.create_unweighted((2 * truth > rng.logistic(size=5000)).astype(int)),
        Classification(class_count=2),
    )
    logits = [2 * truth + first, 2 * truth + 1.01 * first, 2 * truth + 1.3 * second, 3 * second]
    positive = 1 / (1 + np.exp(-0.8 * np.array(logits, np.float32)))
    candidates = Candidates(task, np.stack([1 - positive, positive], axis=2), labels, np.arange(5000))
    best, duplicate, other, noise = compute_contributions(candidates, np.ones(4))
    assert min(best.gain, other.gain) > 0.01 > duplicate.gain > noise.gain
    assert (noise.weight, best.weight > other.weight > 0) == (0, True)
    assert compute_contributions(candidates, np.array([1.0, 1, 9, 1]))[2].gain < other.gain / 2


def create_two_member_sampler(text, boosting_weight, seconds=1.0):
    """Return a sampler whose ensemble has a net and a boosting trial."""
    space, study = parse_space(text + 'sampler = "random"\n[parameters]\n[boosting]', "space"), optuna.create_study()
    records = []
    for number, learner in enumerate(["nets", "boosting"]):
        study.enqueue_trial({"learner": learner})
        hyperparameters = space.sample_configuration(study.ask()).hyperparameters
        records.append(TrialRecord(number, 0, hyperparameters, 1, "", learner, state="complete", train_seconds=seconds))
    contributions = {0: EnsembleContribution(0, 1 - boosting_weight), 1: EnsembleContribution(0, boosting_weight)}
    return Sampler(space, 0, records, study.trials.__getitem__, lambda _: contributions)


@pytest.mark.parametrize(("ensemble_weight", "expected_fraction"), [(1, 0.87), (0.5, 0.375), (0, 0.05)])
def test_learner_frequency_follows_its_ensemble_weight(ensemble_weight, expected_fraction):
    sampler = create_two_member_sampler("", ensemble_weight)
    learners = [sampler.propose_trial(number).configuration.learner for number in range(2, 302)]
    assert learners.count("boosting") / 300 == pytest.approx(expected_fraction, abs=0.08)


@pytest.mark.parametrize(
    ("text", "seconds", "scaled_up_count"), [("adapt = true\n", 1, 2), ("adapt = true\n", 5, 0), ("", 1, 0)]
)
def test_members_are_scaled_up_once_in_an_adaptive_space_within_the_time_limit(text, seconds, scaled_up_count):
    sampler = create_two_member_sampler(text, 0.5, seconds)
    scaled_up = dict(
        proposal.configuration
        for proposal in (sampler.propose_trial(number, 10) for number in range(2, 40))
        if proposal.is_protected
    )
    assert len(scaled_up) == scaled_up_count
    if scaled_up:
        assert (scaled_up["boosting"]["learning_rate"], scaled_up["boosting"]["rounds"]) == (0.025, 2000)
        assert scaled_up["nets"]["epochs"] * scaled_up["nets"]["hidden"][0] >= 1.5 * 100 * 32


def test_silent_optuna_calls_sample_like_public_ones():
    def sample_params(sampler, wrap_trial):
        study = create_memory_study(sampler)
        for _ in range(25):
            suggester = wrap_trial(trial := study.ask())
            value = suggester.suggest_int("a", 1, 10, step=4, log=False)
            if suggester.suggest_categorical("has_b", [True, False]):
                value -= suggester.suggest_float("b", 0.1, 20.05, step=0.3, log=False)
            study.tell(trial, value)
        return [trial.params for trial in study.trials]

    with warnings.catch_warnings(action="ignore"):
        public_sampler = optuna.samplers.TPESampler(seed=0, multivariate=True, group=True, constant_liar=False)
        expected = sample_params(public_sampler, lambda trial: trial)
    with warnings.catch_warnings(action="error"):
        assert sample_params(create_tpe_sampler(0), StepAlignedTrial) == expected
