import os
import pickle
import shutil
import subprocess
import sys

import pytest

import tune_titanic
from tests.helpers import ROOT

PRINT_CACHE_STATE_CODE = """
from tune_titanic.learners.mlp.kernel.entry import draw_batch_indices
print(draw_batch_indices.is_cached, len(draw_batch_indices.load_function().stats.cache_misses))
"""


def test_cache_key_depends_on_source_content_but_not_on_path(tmp_path):
    def get_cache_state(directory):
        env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        return subprocess.check_output(
            [sys.executable, "-c", PRINT_CACHE_STATE_CODE], cwd=directory, env=env, text=True
        ).strip()

    assert get_cache_state(ROOT) == "False 1"
    shutil.copytree(ROOT / "tune_titanic", tmp_path / "tune_titanic")
    assert get_cache_state(tmp_path) == "True 0"
    with (tmp_path / "tune_titanic/learners/mlp/kernel/optimizers.py").open("a") as source:
        source.write("# changed\n")
    assert get_cache_state(tmp_path) == "False 1"


def test_concurrent_loads_share_one_cached_kernel():
    code = """
from concurrent.futures import ThreadPoolExecutor
from numba.core import config
from tune_titanic.utils.jit import get_cache_directory
from tune_titanic.learners.mlp.kernel.entry import draw_batch_indices
original_locators = config.CACHE_LOCATOR_CLASSES
with ThreadPoolExecutor(8) as pool:
    loaded = set(pool.map(lambda _: draw_batch_indices.load_function(), range(8)))
assert [function.stats.cache_path for function in loaded] == [str(get_cache_directory())]
assert config.CACHE_LOCATOR_CLASSES == original_locators
"""
    process = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_corrupt_cache_is_recompiled(tmp_path):
    def get_cache_state():
        env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        return subprocess.check_output(
            [sys.executable, "-c", PRINT_CACHE_STATE_CODE], cwd=ROOT, env=env, text=True
        ).strip()

    get_cache_state()
    for path in tmp_path.glob("*/*.nb?"):
        path.write_bytes(path.read_bytes()[:50])
    assert (get_cache_state(), get_cache_state()) == ("True 1", "True 0")


@pytest.mark.parametrize(
    "change",
    [
        "os.environ['NUMBA_CACHE_DIR'] = '/dev/null/unwritable'",
        "from numba.core import caching, options; del caching._CacheLocator, options.DefaultOptions._nrt",
    ],
    ids=["unwritable cache", "incompatible Numba"],
)
def test_bundle_predicts_when_cache_is_unavailable(change):
    code = f"""
import os, sys
{change}
import tune_titanic
tune_titanic.load("bundle").predict_proba("rows.csv").dump(sys.stdout.buffer)
"""
    stored_directory, env = ROOT / "tests/stored/format-1", os.environ | {"PYTHONPATH": str(ROOT)}
    actual = pickle.loads(subprocess.check_output([sys.executable, "-c", code], cwd=stored_directory, env=env))
    expected = tune_titanic.load(stored_directory / "bundle").predict_proba(stored_directory / "rows.csv")
    assert actual == pytest.approx(expected, abs=1e-6)


def test_contract_suite_passes_with_other_vector_width():
    """LLVM splits vectors that are too wide for this processor, so both widths run anywhere."""
    code = """
import sys, pytest
from tune_titanic.utils import jit
features = "-avx512f" if "+avx512f" in jit.get_cpu_features() else "+avx512f"
jit.get_cpu_features = lambda: features
from tune_titanic.learners.mlp.kernel.simd import LANES
assert LANES == (16 if features == "+avx512f" else 8)
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "tests/learners/test_contract.py", "-k", "CpuBackend"]))
"""
    process = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
