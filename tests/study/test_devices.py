"""The same study on several devices, with too little memory, and on a cluster."""

import os
import signal
import subprocess
import sys
import time

import jax
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import jaxmiss as jm
from jaxmiss.batch import cluster, runner
from jaxmiss.cli.main import app
from tests.oracles import assert_reproduced

pytestmark = pytest.mark.optimized

STUDY = """
replicates = 300
methods = ["complete_case", "mean"]
data = {model = "table", path = "table.csv", n = 100}
missing = {rate = 0.3}
"""
ON_THREE_DEVICES = """
import jax, jax.numpy as jnp, jaxmiss as jm
def factor(key, x):  # LAPACK, which must not run on all the devices at once
    return {"mean[a]": jnp.linalg.cholesky(jnp.eye(2) + jnp.nanmean(x[:, 0]) ** 2)[0, 0]}
study = jm.run_study("study.toml", "sharded", report=False)
study.replay(200).to_pickle("replay.pickle")
samples = study._plan.scenarios[0].samples(0).observed
data = {"model": "table", "path": "table.csv", "n": 100}
own = jm.run_study({"replicates": 300, "methods": [factor], "data": data, "missing": {"rate": 0.3}})
own.estimates.to_pickle("factor.pickle")
jm.listwise(jm.read_table("table.csv")).bootstrap(100).to_pickle("bootstrap.pickle")
print(jm.use_device("cpu")[-12:], len(samples.sharding.device_set))
"""


@pytest.fixture
def local(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(np.random.default_rng(0).normal(size=(50, 2)), columns=["a", "b"]).to_csv("table.csv", index=False)
    (tmp_path / "study.toml").write_text(STUDY)
    return jm.run_study("study.toml")


def test_sharding_over_devices_changes_only_rounding(local):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "3", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", ON_THREE_DEVICES]
    ran = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert ran.stdout == "as 3 devices 3\n", ran.stderr
    pd.testing.assert_frame_equal(jm.open_study("sharded").estimates, local.estimates, rtol=1e-11, atol=1e-13)
    assert_reproduced(pd.read_pickle("replay.pickle"), local.replay(200))
    assert pd.read_pickle("factor.pickle")["estimate"][200] == pytest.approx(np.hypot(1, local.replay(200)["a"].mean()))
    pd.testing.assert_frame_equal(
        pd.read_pickle("bootstrap.pickle"), jm.listwise(jm.read_table("table.csv")).bootstrap(100)
    )


def test_blocks_shrink_until_they_fit_in_memory(local, monkeypatch):
    call, widest = runner.Program.__call__, 32

    def limited(self, *arguments):
        if self._function.size > widest and arguments[1] >= 64:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate")
        return call(self, *arguments)

    fit = jm.listwise(jm.read_table("table.csv"))
    draws = fit.bootstrap(100)
    monkeypatch.setattr(runner.Program, "__call__", limited)
    pd.testing.assert_frame_equal(jm.run_study("study.toml").estimates, local.estimates, rtol=1e-10)
    pd.testing.assert_frame_equal(fit.bootstrap(100), draws, rtol=1e-10)


def test_the_device_is_named_or_refused(local, monkeypatch):
    ran = CliRunner().invoke(app, ["run", "study.toml", "--no-report"])
    assert f"Computed on {jm.use_device()}." in ran.stderr
    if jax.default_backend() == "cpu":
        assert "finds no GPU" in CliRunner().invoke(app, ["run", "study.toml", "--device", "gpu"]).stderr
    with pytest.raises(jm.InputError, match="Cannot reach a Dask scheduler"):
        jm.run_study("study.toml", scheduler=3)
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(jm.InputError, match="extra 'cluster'"), cluster.connected("address"):
        pass


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
def test_a_cluster_loses_and_repeats_nothing_when_a_worker_or_the_client_is_killed(local, tmp_path):
    distributed = pytest.importorskip("distributed")
    (tmp_path / "elsewhere").mkdir()
    with distributed.LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as pool:
        worker = [
            sys.executable,
            "-m",
            "distributed.cli.dask_worker",
            pool.scheduler_address,
            "--no-nanny",
            "--no-dashboard",
        ]
        worker += ["--nthreads", "1", "--host", "127.0.0.1"]
        workers = [subprocess.Popen(worker, cwd="elsewhere", stderr=subprocess.DEVNULL) for _ in range(2)]
        command = [sys.executable, "-m", "jaxmiss.cli", "run", "study.toml", "--out", "out", "--replicates", "20000"]

        def wait_for(chunks):
            deadline = time.monotonic() + 200
            while len(list(tmp_path.glob("out/estimates/s*"))) < chunks:
                assert time.monotonic() < deadline
                time.sleep(0.02)

        try:
            with distributed.Client(pool, set_as_default=False) as client:
                client.wait_for_workers(2, timeout=100)
                with subprocess.Popen(
                    [*command, "--scheduler", pool.scheduler_address], stderr=subprocess.DEVNULL
                ) as run:
                    wait_for(10)
                    workers[0].send_signal(signal.SIGKILL)
                    wait_for(60)
                    run.send_signal(signal.SIGKILL)
                assert not jm.open_study("out").complete
                resumed = jm.run_study("study.toml", "out", replicates=20_000, scheduler=client, report=False)
                data = {"model": lambda key, n: jax.random.normal(key, (n, 1)), "n": 20, "truth": {"mean[x1]": 0}}
                own = {"replicates": 64, "methods": ["mean"], "data": data, "missing": {"rate": 0.1}}
                assert_reproduced(jm.run_study(own, scheduler=client).estimates, jm.run_study(own).estimates)
        finally:
            for process in workers:
                process.kill()
                process.wait()
    assert_reproduced(resumed.estimates, jm.run_study("study.toml", replicates=20_000).estimates)
