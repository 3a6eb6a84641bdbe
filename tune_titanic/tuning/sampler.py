"""Sampling the next configuration from Optuna, at a cost that does not grow with the study."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from heapq import nsmallest
from typing import Any, NamedTuple

import numpy as np
import optuna
from optuna.trial import FrozenTrial, TrialState

from tune_titanic.learners.base import get_planner_class
from tune_titanic.storage.records import StopReason, TrialRecord
from tune_titanic.tuning.contributions import EnsembleContribution
from tune_titanic.tuning.optuna_calls import StepAlignedTrial, create_memory_study, create_tpe_sampler
from tune_titanic.tuning.spaces.space import SampledConfiguration, Space

_WINDOW_BEST_COUNT, _WINDOW_RECENT_COUNT = 30, 90
"""TPE sees this many of the best trials and of the latest ones."""
_REFRESH_INTERVAL_BOUNDS = (3, 30)
"""The window is rebuilt after a tenth of the trial count, clipped to these bounds."""
_MIN_LEARNER_WEIGHT = 0.1
_SCALE_UP_FRACTION = 0.35
"""The fraction of trials that scale up an ensemble member, if one is eligible."""
_SCALE_UP_COST_FACTOR = 2.5
"""The expected training time of a scaled-up trial, relative to its member's."""
_FIRST_STACKING_TRIAL, _STACKING_INTERVAL_FACTOR = 16, 1.5
"""Stacking runs at this trial number, whenever the trial count has grown by this factor, and near the end."""
_MIN_TRIALS_TO_STACK, _MAX_BASES = 4, 6
_RANDOM_NET_COUNT = 9
_UNINFORMATIVE_REASONS = (
    StopReason.OUT_OF_TIME,
    StopReason.INTERRUPTED,
    StopReason.FILE_CORRUPT,
    StopReason.MISSING_FROM_JOURNAL,
)


class Proposal(NamedTuple):
    configuration: SampledConfiguration
    trial: optuna.Trial
    is_protected: bool
    """Whether the trial is exempt from early stopping."""
    bases: tuple[int, ...] = ()


class Sampler:
    """Samples from a small in-memory study that is periodically rebuilt from the run's study, with a new seed.

    With `estimate_contributions`, a trial's value is its gain for the ensemble at the time of the rebuild. Otherwise,
    it is the trial's own loss.
    """

    def __init__(
        self,
        space: Space,
        seed: int,
        records: list[TrialRecord],
        get_stored_trial: Callable[[int], FrozenTrial],
        estimate_contributions: Callable[[Sequence[TrialRecord]], dict[int, EnsembleContribution]] | None = None,
        has_user_metric: bool = False,
    ) -> None:
        self._has_user_metric, self._failures = has_user_metric, Counter[str]()
        self._user_studies = {name: create_memory_study() for name in space.user_learners}
        """TPE hardly tunes a weaker learner in a shared study, so each of the user's has its own."""
        self._space, self._seed, self._records = space, seed, records
        self._get_stored_trial, self._estimate_contributions = get_stored_trial, estimate_contributions
        self._starting_trials, self._learners = space.list_starting_trials(), list(space.learner_spaces)
        self._contributions: dict[int, EnsembleContribution] = {}
        self._scaled_up_trials: set[int] = set()
        self._window_study, self._next_rebuild_trial = create_memory_study(), 0
        stacked_numbers = [record.number for record in records if record.bases]
        self._stacked_trial_count, self._last_stacked_trial = len(stacked_numbers), max(stacked_numbers, default=0)
        self._has_final_stack = False

    def propose_stacked_trial(self, number: int, is_ending: bool) -> Proposal | None:
        """Return a stacked trial on the members with the largest weights, or None if none is due."""
        is_last = is_ending and not self._has_final_stack and number >= self._last_stacked_trial + _MIN_TRIALS_TO_STACK
        if self._space.stack is None or not (
            is_last or number >= max(_FIRST_STACKING_TRIAL, _STACKING_INTERVAL_FACTOR * self._last_stacked_trial)
        ):
            return None
        self._last_stacked_trial, self._has_final_stack = number, is_ending
        self._rebuild_window(number)
        members = (number for number, contribution in self._contributions.items() if contribution.weight)
        if not (bases := tuple(sorted(nsmallest(_MAX_BASES, members, lambda base: -self._contributions[base].weight)))):
            return None
        self._stacked_trial_count += 1
        return Proposal(
            SampledConfiguration("nets", get_planner_class("nets").resolve_space_params(self._space.stack)),
            self._window_study.ask(),
            True,
            bases,
        )

    def propose_trial(
        self, number: int, max_seconds: float = np.inf, *, on_gpu: bool = False, excluded_learners: Collection[str] = ()
    ) -> Proposal:
        """Return a starting trial, a scaled-up member or a new sample.

        A scaled-up trial is expected to take under `max_seconds`. Starting trials keep their order, even `on_gpu`.
        `excluded_learners` are skipped unless no other learner is available.
        """
        rng, member = np.random.default_rng([self._seed, number, 2]), None
        allowed = (self._space.gpu_learners if on_gpu else None) or self._learners
        allowed = [name for name in allowed if name not in excluded_learners] or allowed
        is_start = number - self._stacked_trial_count < len(self._starting_trials)
        is_start = (
            is_start
            and self._starting_trials[number - self._stacked_trial_count].params["learner"] not in excluded_learners
        )
        params: dict[str, Any] = {}
        with np.errstate(all="ignore"):  # thread-local; TPE takes logarithms of densities that underflow
            if number >= self._next_rebuild_trial:
                self._rebuild_window(number)
            if is_start:
                params = self._starting_trials[number - self._stacked_trial_count].params
            elif rng.random() < _SCALE_UP_FRACTION and (
                member := self._choose_member_to_scale_up(rng, max_seconds, on_gpu)
            ):
                params = self._get_stored_trial(member.number).params
            elif len(self._space.learner_spaces) > 1:
                params = {"learner": self._choose_learner(rng, allowed)}
            study = self._get_study(params.get("learner", self._learners[0]))
            if params:
                study.enqueue_trial(params)
            trial = study.ask()
            sampled = self._space.sample_configuration(StepAlignedTrial(trial))
        if is_start:
            sampled = self._starting_trials[number - self._stacked_trial_count].complete_configuration or sampled
        if member:
            sampled = SampledConfiguration(
                member.learner, get_planner_class(member.learner).scale_up_params(member.hyperparameters, rng)
            )
        return Proposal(sampled, trial, is_start or member is not None)

    def _get_study(self, learner: str) -> optuna.Study:
        return self._user_studies.get(learner, self._window_study)

    def sample_random_nets(self) -> list[dict[str, Any]]:
        if "nets" not in self._space.learner_spaces:
            return []
        study = create_memory_study(optuna.samplers.RandomSampler(self._seed))
        return [
            self._space.learner_spaces["nets"].sample_hyperparameters(StepAlignedTrial(study.ask()))
            for _ in range(_RANDOM_NET_COUNT)
        ]

    def _choose_member_to_scale_up(
        self, rng: np.random.Generator, max_seconds: float, only_nets: bool
    ) -> TrialRecord | None:
        """Draw a member that has not been scaled up yet, with probability proportional to its squared weight."""
        members = [
            record
            for record in (
                self._records[number] for number, contribution in self._contributions.items() if contribution.weight
            )
            if record.number not in self._scaled_up_trials
            and (record.learner == "nets" if only_nets else get_planner_class(record.learner).can_scale_up)
            and _SCALE_UP_COST_FACTOR * record.train_seconds / record.copies_per_split < max_seconds
        ]
        if not (members and self._space.adapt):
            return None
        weights = np.array([self._contributions[record.number].weight for record in members]) ** 2
        member = members[rng.choice(len(members), p=weights / weights.sum())]
        self._scaled_up_trials.add(member.number)
        return member

    def _choose_learner(self, rng: np.random.Generator, allowed: list[str]) -> str:
        """Draw a learner. Its probability grows with its ensemble weight and falls with its consecutive failures."""
        weights = dict.fromkeys(self._space.learner_spaces, _MIN_LEARNER_WEIGHT)
        for number, contribution in self._contributions.items():
            weights[self._records[number].learner] += contribution.weight
        probabilities = np.array(
            [weights[name] * get_planner_class(name).trial_weight / (1 + self._failures[name]) ** 2 for name in allowed]
        )
        return str(rng.choice(allowed, p=probabilities / probabilities.sum()))

    def record_result(self, record: TrialRecord) -> None:
        if record.learner in self._user_studies:
            has_failed = record.state == "failed" or record.reason == StopReason.OUT_OF_TIME
            self._failures[record.learner] = self._failures[record.learner] + 1 if has_failed else 0
        if (
            record.reason.startswith(StopReason.LIBRARY_UNAVAILABLE)
            and record.learner in self._learners
            and len(self._learners) > 1
        ):
            self._learners.remove(record.learner)
        if not (self._uses_gain(record) and record.state == "complete"):  # a gain is known only after a rebuild
            self._add_to_window(record)

    def _add_to_window(self, record: TrialRecord) -> None:
        """Add `record` to its study. Pruned and diverged trials count as bad; interrupted ones are skipped."""
        if self._space.sampler == "random" or record.reason in _UNINFORMATIVE_REASONS:
            return
        stored, complete = self._get_stored_trial(record.number), record.state == "complete"
        if not stored.params:  # the journal lost them, or the trial is stacked
            return
        self._get_study(record.learner).add_trial(
            optuna.trial.create_trial(
                state=TrialState.COMPLETE if complete else TrialState.PRUNED,
                value=self._get_objective_value(record) if complete else None,
                params=stored.params,
                distributions=stored.distributions,
            )
        )

    def _get_objective_value(self, record: TrialRecord) -> float:
        """Return the value that TPE minimizes."""
        return -self._contributions[record.number].gain if self._uses_gain(record) else record.objective

    def _uses_gain(self, record: TrialRecord) -> bool:
        """Return False for a user's learner or metric, which is tuned by each trial's own objective."""
        return (
            bool(self._estimate_contributions)
            and record.learner not in self._user_studies
            and not self._has_user_metric
        )

    def _rebuild_window(self, number: int) -> None:
        seed = int(np.random.default_rng([self._seed, number]).integers(2**31))
        create_sampler = create_tpe_sampler if self._space.sampler == "tpe" else optuna.samplers.RandomSampler
        self._window_study = create_memory_study(create_sampler(seed))
        self._user_studies = {name: create_memory_study(create_sampler(seed)) for name in self._user_studies}
        self._next_rebuild_trial = max(
            number + int(np.clip(number // 10, *_REFRESH_INTERVAL_BOUNDS)), len(self._starting_trials)
        )
        finished = [record for record in self._records if record.state != "running" and not record.bases]
        older = (record for record in finished[:-_WINDOW_RECENT_COUNT] if record.state == "complete")
        window = [*nsmallest(_WINDOW_BEST_COUNT, older, key=self._get_rank_key), *finished[-_WINDOW_RECENT_COUNT:]]
        if self._estimate_contributions and (complete := [record for record in window if record.state == "complete"]):
            self._contributions = self._estimate_contributions(complete)
        for record in window:
            self._add_to_window(record)

    def _get_rank_key(self, record: TrialRecord) -> tuple[float, ...]:
        """Sort by ensemble weight, then by the last window's gain, then by objective."""
        gain, weight = self._contributions.get(record.number, EnsembleContribution(-np.inf, 0))
        return -weight, -gain if self._uses_gain(record) else 0, record.objective
