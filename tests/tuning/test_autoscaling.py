"""Ray's autoscaler with its fake provider, whose nodes are processes on this machine.

`ray.cluster_utils.AutoscalingCluster` starts the same provider, but first stops every Ray on the machine.
"""

import json
from contextlib import suppress

import psutil
import pytest

from tests.helpers import filter_running_processes, read_trial_records, wait_until
from tests.tuning.clusters import HEAD_ADDRESS, Cluster

HEAD_ID = "f" * 51 + "00000"
CONFIG = {
    "cluster_name": "fake",
    "provider": {
        "type": "external",  # under its own name, it reads a file that Ray's wheel lacks
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
        "launch_multiple": True,
        "head_node_id": HEAD_ID,
        "gcs_address": HEAD_ADDRESS,
    },
    "available_node_types": {
        "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "one": {"resources": {"CPU": 1, "object_store_memory": 10**8}, "node_config": {}, "max_workers": 4},
    },
    "head_node_type": "ray.head.default",
    "max_workers": 4,
    "upscaling_speed": 10,
    "idle_timeout_minutes": 0.1,
    "auth": {},
    "file_mounts": {},
    "cluster_synced_files": [],
    **{
        f"{kind}_commands": []
        for kind in ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
    },
}


@pytest.mark.slow
def test_search_acquires_and_releases_autoscaled_workers(tmp_path, quick_space):
    (tmp_path / "config.yaml").write_text(json.dumps(CONFIG))
    variables = dict.fromkeys(("RAY_FAKE_CLUSTER", "RAY_enable_autoscaler_v2", "AUTOSCALER_UPDATE_INTERVAL_S"), "1")
    variables |= dict.fromkeys(("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"), HEAD_ID)
    with Cluster() as cluster:
        head = cluster.add_node("--num-cpus=0", f"--autoscaling-config={tmp_path / 'config.yaml'}", **variables)

        def count_worker_nodes():
            with suppress(psutil.NoSuchProcess):
                processes = filter_running_processes(head.children(recursive=True))
                return sum(process.name() == "raylet" for process in processes) - 1

        assert count_worker_nodes() == 0
        options = ["--address", HEAD_ADDRESS, "--space", quick_space, "--time", "inf", "--cutoff", 1, "--cpus", 2]
        search = cluster.start_cli("search", *options, "--out", run := tmp_path / "run")
        try:
            wait_until(
                lambda: len({record.worker for record in read_trial_records(run, "complete")}) == 2 or search.poll()
            )
            assert wait_until(count_worker_nodes) == 2
        finally:
            search.terminate()
        assert search.wait(60) == 0, search.stderr.read()
        wait_until(lambda: count_worker_nodes() == 0)
