"""A local search uses only this machine's loopback interface and resources."""

import ipaddress
import os
import socketserver
import threading
from contextlib import suppress
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest

from tests.helpers import read_trial_records, run_cli, start_cli, wait_until
from tune_titanic import UserError
from tune_titanic.execution.local import check_loopback
from tune_titanic.utils.cpu_limits import read_cgroup_quotas


@pytest.fixture
def proxy():
    """Start an HTTP proxy that records the first line of each request, and forwards nothing."""
    requests = []

    class Recorder(socketserver.StreamRequestHandler):
        def handle(self):
            requests.append(self.rfile.readline().decode())
            self.wfile.write(b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 0\r\n\r\n")

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Recorder) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_address[1]}", requests
        server.shutdown()


@pytest.mark.parametrize("extras", [[], ["--ray-dashboard", "--tensorboard"]], ids=["plain", "with dashboards"])
def test_only_loopback_is_used(extras, proxy, tmp_path):
    url, requests = proxy
    (tmp_path / "home").mkdir()
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    env.setdefault("XDG_CACHE_HOME", str(os.path.expanduser("~/.cache")))  # noqa: PTH111
    env |= {"HOME": str(tmp_path / "home"), "no_proxy": "127.0.0.1,localhost", "NO_PROXY": "127.0.0.1,localhost"}
    env |= dict.fromkeys(("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"), url)
    search = start_cli("search", "--time", "inf", "--out", tmp_path / "run", *extras, env=env)
    try:
        wait_until(lambda: len(read_trial_records(tmp_path / "run", "complete")) > 3)
        sockets = []
        for process in (search, *search.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                sockets += process.net_connections()
        if extras:
            lines = iter(search.stdout.readline, "")
            for name in ("Ray's dashboard: ", "TensorBoard: "):
                address = next(line for line in lines if line.startswith(name)).removeprefix(name).split()[0]
                assert build_opener(ProxyHandler({})).open(address, timeout=60).status == 200
            assert list((tmp_path / "run/tensorboard").glob("trial*/events*"))
    finally:
        search.terminate()
        search.communicate(timeout=60)
    assert any(connection.status == psutil.CONN_LISTEN for connection in sockets)
    for address in (
        ipaddress.ip_address(endpoint.ip)
        for connection in sockets
        for endpoint in (connection.laddr, connection.raddr)
        if endpoint
    ):
        assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, sockets
    assert requests == []
    assert not list((tmp_path / "home").iterdir())


def test_search_handles_long_tmpdir_one_cpu_and_unrelated_ray_address(tmp_path, quick_space):
    long_directory = tmp_path / ("long name " * 15)
    long_directory.mkdir()
    env, one_cpu = (
        os.environ | {"TMPDIR": str(long_directory), "RAY_ADDRESS": "127.0.0.1:9"},
        str(min(os.sched_getaffinity(0))),
    )
    run_cli(
        "search",
        "--space",
        quick_space,
        "--trials",
        4,
        "--out",
        tmp_path / "run",
        env=env,
        prefix=["taskset", "-c", one_cpu],
    )
    assert len({record.worker for record in read_trial_records(tmp_path / "run")}) == 1
    assert not list(long_directory.iterdir())


def test_non_loopback_address_is_rejected():
    check_loopback(["127.0.0.1", "::1", "localhost"])
    for host in ("192.0.2.7", "0.0.0.0", "some-host"):
        with pytest.raises(UserError, match=f"{host} instead of loopback"):
            check_loopback(["127.0.0.1", host])


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, [2.5]),
        ("0::/outside", {"cpu.max": "100000 100000"}, [1]),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "300", "cpu,cpuacct/cpu.cfs_period_us": "100"}, [3]),
        ("3:cpu:/\n2:memory:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, []),
    ],
)
def test_cgroup_quotas_are_read(membership, files, expected, tmp_path):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert read_cgroup_quotas(tmp_path / "membership", tmp_path) == expected


def test_fold_count_follows_available_cores(tmp_path):
    """Titanic gets 6 folds with a budget of 20 core-seconds, and 10 with 40."""
    one_cpu = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    options = ["--time", 20, "--cpus", 64]
    search = start_cli("search", *options, "--space", "tabular", "--out", tmp_path / "run", prefix=one_cpu)
    try:
        line = next(line for line in search.stdout if line.startswith("Searching"))
    finally:
        search.kill()
    assert "in 6 folds" in line


def test_missing_gpu_is_rejected(tmp_path):
    process = run_cli(
        "search", "--gpus", 1, "--out", tmp_path / "run", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, status=1
    )
    assert "Ray finds no GPU on this machine" in process.stderr
    assert not (tmp_path / "run").exists()
