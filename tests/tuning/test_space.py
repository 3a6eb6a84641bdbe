import math

import optuna
import pytest

from tests.helpers import make_customer_table, make_house_table, prepare_table
from tune_titanic import UserError
from tune_titanic.learners.base import get_planner_class
from tune_titanic.learners.mlp.sizing import TrialSizer
from tune_titanic.learners.mlp.spec import Hyperparameters
from tune_titanic.tuning.spaces.files import parse_space, read_built_in_spaces, read_space


def load_built_in_space(name):
    return parse_space(read_space(name), name)


def sample_hyperparameters(space, count):
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    for start in space.list_starting_trials():
        study.enqueue_trial(start.params)
    samples = [space.sample_configuration(study.ask()) for _ in range(count)]
    return [get_planner_class(name).hyperparameter_type(**values) for name, values in samples]


@pytest.mark.parametrize("name", read_built_in_spaces())
def test_built_in_spaces_begin_with_their_starts(name):
    space = load_built_in_space(name)
    starts = [start for start in space.start if start.get("learner", "nets") in space.learner_spaces]
    for start, sampled in zip(starts, sample_hyperparameters(space, 40), strict=False):
        values = sampled.model_dump() | {"learner": start.get("learner")}
        if "hidden" in values:
            values |= {"layers": len(sampled.hidden), "width": sampled.hidden[-1]}
        assert start.items() <= values.items()


@pytest.mark.parametrize(("table", "target"), [(make_house_table(99), "price"), (make_customer_table(99), "plan")])
def test_no_built_in_start_is_dropped_for_either_task(table, target):
    space = load_built_in_space("tabular").filter_for_task(prepare_table(table, target=target).dataset.task)
    assert (len(space.list_starting_trials()), space.describe_dropped_starts()) == (len(space.start), None)


def test_fcdnn_is_the_recipe():
    samples = sample_hyperparameters(load_built_in_space("fcdnn"), 600)
    assert load_built_in_space("fcdnn").sampler == "random"
    assert {len(params.hidden) for params in samples} == {1, 2, 3, 4}
    assert {width for params in samples for width in params.hidden} == {2, 4, 8, 16, 32, 64}
    assert any(len(set(params.hidden)) == 4 for params in samples)
    assert len({params.activation for params in samples} - {"SELU", "SiLU"}) == 9
    assert {params.batch_size for params in samples} == {1, 2, 4, 5, 8, 10, 16, 20, 25, 32}
    assert {params.epochs for params in samples} == {500 * w for w in range(1, 8)}
    for params in samples:
        assert (params.loss, params.output_activation, params.init) == ("squared-error", True, "linear")
        assert 0 < params.momentum <= 0.9 if params.optimizer in ("SGD", "RMSprop") else params.momentum == 0
        if params.schedule == "fixed":
            assert params.learning_rate == 0.0001
        else:
            assert (params.schedule, params.decay) == ("decayed", pytest.approx(0.99 + params.epochs / 500 / 1200))


def test_three_layer_starts_with_the_recipes_net():
    expected = {
        "activation": "sigmoid",
        "init": "normal",
        "optimizer": "SGD",
        "learning_rate": 0.005,
        "batch_size": 50,
        "loss": "cross-entropy",
    }
    assert sample_hyperparameters(load_built_in_space("three-layer"), 1) == [
        Hyperparameters(hidden=(120,), replacement=True, epochs=1000 / 16, **expected)
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[parameters\n", "not valid TOML"),
        ("", "no learner is searched"),
        ('sampler = "grid"\n[parameters]', "sampler: Input should be 'tpe' or 'random'"),
        ('samplr = "tpe"\n[parameters]', "samplr: unknown key. Allowed here: 'sampler'"),
        ("[parameters]\nlearning_rat = 1", "Did you mean 'learning_rate'"),
        ('[parameters]\nactivation = ["ReLU", "gelu"]', "parameters.activation: 'gelu' is not allowed.*'tanh'"),
        (
            "[parameters]\nwidth = {low = 0, high = 8}",
            "parameters.width: 0.0 is not allowed.*greater than or equal to 1",
        ),
        ("[parameters]\n[boosting]\nleaves = 1", "boosting.leaves: 1 is not allowed"),
        ('[parameters]\n[[start]]\nlearner = "forrest"', "start 1 called 'forrest'. Did you mean 'forest'"),
        ("[parameters]\nlayers = 0", "parameters.layers.*from 1 to 16"),
        ("[parameters]\ndropout = {low = 0.5, high = 0.1}", "parameters.dropout.*low <= high"),
        ("[parameters]\ndropout = {low = 0, high = 0.1, log = true}", "low > 0"),
        ("[parameters]\ndropout = {lo = 0}", "parameters.dropout.lo: unknown key.*'low'"),
        ('[parameters]\nmomentum = {value = 0.5, when = {optimizer = ["SGD"]}}', "depends on 'optimizer'"),
        (
            '[parameters]\noptimizer = "SGD"\nmomentum = {value = 0.5, when = {optimizer = ["sgd"]}}',
            "when.optimizer: 'sgd'",
        ),
        ("[parameters]\nwidth = [8, 16]\n[[start]]\nwidht = 9", r"in \[start 1\] called 'widht'"),
    ],
)
def test_invalid_space_error_names_the_key_and_allowed_values(text, message):
    with pytest.raises(UserError, match=message):
        parse_space(text, "mine.toml")


@pytest.mark.parametrize(
    ("text", "expected_learners"),
    [
        ("[boosting]", ["boosting"]),
        ("[forest]\nrounds = 5", ["forest"]),
        ("[boosting]\n[forest]", ["boosting", "forest"]),
        ('learners = ["forest"]', ["forest"]),
        ("[parameters]\n[boosting]", ["nets", "boosting"]),
    ],
)
def test_space_searches_exactly_the_learners_with_a_table(text, expected_learners):
    task = prepare_table(make_house_table(99), target="price").dataset.task
    assert list(parse_space(text, "mine.toml").filter_for_task(task).learner_spaces) == expected_learners


def test_a_case_may_be_for_one_task():
    space = parse_space('[parameters]\nwidth = [{value = 7, task = "regression"}, {value = 9}]', "mine.toml")
    tasks = (
        prepare_table(table, target=name).dataset.task
        for table, name in ((make_house_table(99), "price"), (make_customer_table(99), "plan"))
    )
    assert [sample_hyperparameters(space.filter_for_task(task), 1)[0].hidden for task in tasks] == [(7,), (9,)]


def test_trials_shrink_with_the_time_and_grow_with_the_workers():
    dataset, large = (
        prepare_table(make_customer_table(5000), target="plan").dataset,
        Hyperparameters(hidden=(512, 512), epochs=100),
    )
    long_budget, medium_budget, short_budget = (
        TrialSizer(dataset, seconds).fit_params_to_budget(large, "cpu", seconds, 2)[0] for seconds in (1e5, 120, 5)
    )
    assert long_budget == large
    assert medium_budget.hidden == large.hidden
    assert 6 <= medium_budget.epochs < 100
    assert max(short_budget.hidden) < 512
    small, sizer = Hyperparameters(hidden=(8,), epochs=20), TrialSizer(dataset, math.inf)
    few, some, many = (
        sizer.fit_params_to_budget(small, "cpu", math.inf, worker_count)[1] for worker_count in (2, 8, 200)
    )
    assert 1 == few < some < many == 16
    sizer.record_timing("gpu", small, 1000, 1)
    assert sizer.fit_params_to_budget(small, "gpu", math.inf, 2)[1] * len(dataset.plan.get_splits(0)) >= 16
