"""The mapping between Tune's actors and the pool's workers."""

from typing import Any
from uuid import uuid4

import ray
from ray import tune

from tune_titanic.execution.cluster_resources import make_group_name
from tune_titanic.execution.ray_compat import TuneController
from tune_titanic.tuning.pool import Worker


class ActorRegistry:
    """Routes each trial to the worker that it was sized for.

    Tune reuses an actor only for an equal resource request, so each worker's request has a unique group name.
    A registry serves one search at a time, and can keep its idle actors for the next search.
    """

    def __init__(self) -> None:
        self.search_id = uuid4().hex
        self._controller: TuneController | None = None
        self._manager: Any = None
        self._idle_actors: dict[str, Any] = {}
        self._group_names: dict[Worker, str] = {}
        self._workers_by_trial: dict[str, Worker] = {}
        self._init_trials: dict[Worker, Any] = {}

    def build_trial_config(self, trial_id: str, worker: Worker) -> dict[str, Any]:
        """Return the Tune config entries that route the trial `trial_id` to `worker`."""
        self._workers_by_trial[trial_id] = worker
        if worker not in self._group_names:
            reusable_actors = self._idle_actors if worker.device == "cpu" else {}
            self._group_names[worker] = next(iter(reusable_actors), None) or make_group_name(
                self.search_id, worker.device
            )
        return {"resource": worker.device.upper(), "group": self._group_names[worker]}

    @staticmethod
    def build_resource_request(config: dict[str, Any]) -> Any:
        """Return the placement group for `config`. A GPU worker reserves no CPU, so CPU workers cannot block it."""
        return tune.PlacementGroupFactory([{config["resource"]: 1}], name=config["group"])

    def on_trial_added(self, scheduler_view: Any, trial: Any) -> None:
        if self._controller is None:
            self._controller = TuneController(scheduler_view, self._manager)
            self._manager = self._controller.actor_manager
        if (worker := self.get_worker(trial)).state == "asked":
            self._init_trials[worker] = trial
            self._controller.reserve_cache_slot(trial, self._idle_actors.pop(self._group_names[worker], None))

    def get_worker(self, trial: Any) -> Worker:
        return self._workers_by_trial[trial.trial_id]

    def detach_worker(self, trial: Any) -> Worker:
        return self._workers_by_trial.pop(trial.trial_id)

    def release_worker(self, worker: Worker) -> None:
        """Release `worker`, which must have no running trial except its initialization."""
        assert self._controller is not None
        init_trial = self._init_trials.pop(worker)
        self._controller.release_cache_slot(init_trial)
        if self._workers_by_trial.pop(init_trial.trial_id, None):
            self._controller.stop_trial(init_trial)

    def finish_search(self, *, keep_idle: bool) -> None:
        """Kill all actors and cancel their requests. With `keep_idle`, keep the idle CPU workers."""
        if self._controller is None or not ray.is_initialized():
            return
        for worker, init_trial in self._init_trials.items():
            if (actor := self._controller.pop_idle_actor(init_trial)) and worker.device == "cpu":
                self._idle_actors[self._group_names[worker]] = actor
        self._idle_actors = self._idle_actors if keep_idle else {}
        self._controller.kill_actors(excluded=list(self._idle_actors.values()))
        self._controller, self._group_names, self._workers_by_trial, self._init_trials = None, {}, {}, {}
