import shutil
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings

import tune_titanic
from tests.helpers import QUICK_SPACE, make_customer_table, make_house_table, run_cli

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")
QUICK_TEST_PATHS = (
    "tests/io/",
    "tests/schema/",
    "tests/preprocessing/",
    "tasks/",
    "learners/test_trees",
    "test_conformance",
    "test_onnx_precision",
    "test_weighting",
    "test_coordinator",
    "test_pool",
    "test_sampler",
    "test_space",
    "test_docstrings",
)


def pytest_collection_modifyitems(items):
    for item in items:
        if any(part in item.nodeid.partition("::")[0] for part in QUICK_TEST_PATHS):
            item.add_marker("quick")
        if "contract" in item.nodeid:
            item.add_marker("contract")


@pytest.fixture(scope="session")
def quick_space(tmp_path_factory):
    path = tmp_path_factory.mktemp("space") / "quick.toml"
    path.write_text(QUICK_SPACE)
    return path


@pytest.fixture(scope="session")
def titanic_search(tmp_path_factory):
    """Run the default search from the command line, into a relative path with a space."""
    directory = tmp_path_factory.mktemp("titanic")
    process = run_cli("search", "--trials", 16, "--out", "my runs/a", cwd=directory)
    return tune_titanic.Run(directory / "my runs/a"), process


@pytest.fixture(scope="session")
def titanic_run(titanic_search):
    return titanic_search[0]


@pytest.fixture(scope="session")
def customer_run(tmp_path_factory, quick_space):
    directory = tmp_path_factory.mktemp("customers")
    make_customer_table(900).to_csv(directory / "train.csv", index=False)
    make_customer_table(200, seed=1).drop(columns="plan").to_csv(directory / "test.csv", index=False)
    options = {"test": directory / "test.csv", "space": quick_space, "trials": 14, "out": directory / "run"}
    return tune_titanic.search(directory / "train.csv", "plan", quiet=True, **options)


@pytest.fixture(scope="session")
def house_run(tmp_path_factory):
    """Run a regression in the default space."""
    directory = tmp_path_factory.mktemp("houses")
    test = make_house_table(200, seed=1).drop(columns="price")
    return tune_titanic.search(make_house_table(1500), "price", test=test, trials=6, out=directory / "run", quiet=True)


@pytest.fixture
def search(tmp_path, quick_space):
    """Return a function that searches the quick space, or the space in `text`, without output."""

    def run(*table, name="run", text=None, **options):
        if text:
            (tmp_path / "space.toml").write_text(text)
        options.setdefault("space", tmp_path / "space.toml" if text else quick_space)
        return tune_titanic.search(*table, out=tmp_path / name, **{"quiet": True} | options)

    return run


@pytest.fixture
def copy_of(tmp_path):
    return lambda run: tune_titanic.Run(shutil.copytree(run.path, tmp_path / "copy"))


@pytest.fixture(scope="session", autouse=True)
def _stop_ray():
    yield
    if local := sys.modules.get("tune_titanic.execution.local"):
        local.LOCAL_RAY.stop_node()


@pytest.fixture
def default_sigint():
    """Handle SIGINT even if pytest started with it ignored. Child processes then start with its default action."""
    original_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, original_handler)
