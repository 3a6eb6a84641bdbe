"""Training a recorded trial again, in this process."""

from tune_titanic.datasets.dataset import Dataset
from tune_titanic.ensemble.predictions import StoredPredictions
from tune_titanic.ensemble.stacking import build_stacking_dataset
from tune_titanic.learners.base import TrainingResult, get_planner_class
from tune_titanic.storage.directory import RunDirectory
from tune_titanic.storage.records import TrialRecord
from tune_titanic.tuning.assignment import build_trial_spec
from tune_titanic.tuning.spaces.files import load_stored_space


def retrain_trial(directory: RunDirectory, dataset: Dataset, record: TrialRecord) -> TrainingResult:
    """Retrain the trial of `record`. It pauses at the same rungs, since its best checkpoint may be at one."""
    directory.require_trust()
    space = load_stored_space(directory)
    dataset = build_stacking_dataset(dataset, StoredPredictions(directory, dataset).read_base_predictions(record))
    training, _ = get_planner_class(record.learner).start_training(
        dataset, build_trial_spec(record, space.curve_points), "cpu"
    )
    milestones = space.early_stopping.compute_milestones()
    for milestone in milestones:
        training.train_until(milestone / milestones[-1])
    return training.finish_training()
