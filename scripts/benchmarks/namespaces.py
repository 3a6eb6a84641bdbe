"""A Ray cluster on this machine, with one network namespace per node and no route to other hosts. Requires root."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tune_titanic.utils.jit import get_cache_directory

HEAD_IP = "10.77.0.1"


def restart_in_namespace() -> None:
    """Re-execute this script in the network namespace of the head node."""
    if "IN_A_NAMESPACE" not in os.environ:
        os.execvpe("unshare", ["unshare", "--net", sys.executable, *sys.argv], os.environ | {"IN_A_NAMESPACE": "1"})


@contextmanager
def start_cluster(temporary_directory: Path, node_count: int, cpus_per_node: int) -> Iterator[None]:
    """Start a head without CPUs and `node_count` worker nodes. With `node_count=0`, the head serves Ray Jobs."""

    def run_shell_command(command: str) -> None:
        subprocess.run(command, shell=True, check=True)

    def kill_process_tree(process: psutil.Process) -> None:
        for member in (process, *process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                member.kill()

    (temporary_directory / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray would ask cloud metadata addresses
    os.environ.update(
        NUMBA_CACHE_DIR=str(get_cache_directory().parent), HOME=str(temporary_directory), RAY_USAGE_STATS_ENABLED="0"
    )
    os.environ.update(PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN="benchmark", RAY_enable_worker_prestart="0")
    run_shell_command(
        f"ip link set lo up && ip link add br0 type bridge && ip addr add {HEAD_IP}/24 dev br0 && ip link set br0 up"
    )
    with ExitStack() as stack:
        for node in range(node_count + 1):
            ip = f"10.77.0.{node + 1}"
            prefix = []
            role = ["--head", "--num-cpus=0", f"--include-dashboard={not node_count}"]
            if node:
                namespace_process = psutil.Popen(
                    ["unshare", "--net", "sh", "-c", "echo && exec sleep 1d"], stdout=subprocess.PIPE
                )
                stack.callback(kill_process_tree, namespace_process)
                namespace_process.stdout.readline()
                prefix = ["nsenter", f"--target={namespace_process.pid}", "--net"]
                role = [f"--address={HEAD_IP}:6379", f"--num-cpus={cpus_per_node}"]
                run_shell_command(
                    f"ip link add v{node} type veth peer name eth0 netns {namespace_process.pid} && ip link set v{node} master br0 up"
                )
                run_shell_command(
                    f"{' '.join(prefix)} sh -c 'ip link set lo up; ip addr add {ip}/24 dev eth0; ip link set eth0 up'"
                )
            log = temporary_directory / f"{node}.log"
            options = [f"--node-ip-address={ip}", f"--temp-dir={temporary_directory}/ray"]
            command = [
                "ray",
                "start",
                "--block",
                "--object-store-memory=400000000",
            ]
            with log.open("w") as file:
                ray_process = psutil.Popen([*prefix, *command, *role, *options], stdout=file, stderr=file)
            stack.callback(kill_process_tree, ray_process)
            while "Ray runtime started" not in log.read_text():
                assert ray_process.poll() is None, log.read_text()
                time.sleep(0.2)
        yield
