import gc
import json
import os
import sys
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).parent
# Test processes share compiled code with each other, and leave the user's cache alone.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(HERE.parent / ".pytest_cache" / "jax"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", "-1")  # a bounded cache scans its folder at every write
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the test processes already fill the cores
os.environ["MPLBACKEND"] = "agg"
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
# JAX 0.10's older code generator compiles in half the time. No core is free to share the compiling.
OLDER = " --xla_cpu_use_fusion_emitters=false" * version("jaxlib").startswith("0.10.")
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1" + OLDER)

import jax  # noqa: E402
import pandas as pd  # noqa: E402
import pytest  # noqa: E402

from jaxmiss.batch import runner  # noqa: E402

gc.set_threshold(100_000)  # tracing makes many objects and little garbage


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Most tests spend their time compiling, which is several times quicker without LLVM's optimisations."""
    jax.config.update("jax_disable_most_optimizations", item.get_closest_marker("optimized") is None)


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code():
    """Linux allows a process 65,530 memory maps, and every compiled loop holds some."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        runner._program.cache_clear()
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def reference():
    """R's frozen answers; see reference/make_reference.R."""
    return json.loads((HERE / "reference" / "normal.json").read_text())


@pytest.fixture
def air():
    return pd.read_csv(HERE / "data" / "airquality.csv").iloc[:, :4]


@pytest.fixture
def faithful():
    return pd.read_csv(HERE / "data" / "faithful.csv")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")
