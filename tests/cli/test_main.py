import signal
import subprocess
import sys
import time

import pandas as pd
import pytest
from typer.testing import CliRunner

import jaxmiss as jm
from jaxmiss.cli.main import app
from jaxmiss.study.plan import Plan
from tests.oracles import assert_reproduced

pytestmark = pytest.mark.optimized

STUDY = """
replicates = 20000
chunk_size = 256
methods = ["mean"]
data = {n = 200, mean = [0, 1]}
missing = {rate = 0.3}
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "small.toml").write_text(STUDY)
    return "small.toml"


def test_run_then_show(config, tmp_path):
    ran = CliRunner().invoke(app, ["run", config, "--replicates", "100"])
    assert ran.exit_code == 0
    assert "100/100" in ran.stderr
    assert "mean[x1] (true value 0)" in ran.stdout
    assert (tmp_path / "results" / "small" / "report.html").exists()
    assert "var[x2] (true value 1)" in CliRunner().invoke(app, ["show", "results/small", "--term", "var[x2]"]).stdout


def test_export_then_replay_a_failure(config, tmp_path):
    def run(line):
        result = CliRunner().invoke(app, line.split())
        assert result.exit_code == 0, result.output
        return result.stdout

    (tmp_path / config).write_text(STUDY + 'grid = {"missing.rate" = [0.3, 0.99]}')
    assert "jaxmiss replay" in run("run small.toml --replicates 100 --no-report --out study")
    study = jm.open_study("study")
    run("show study --out summary.xlsx")
    pd.testing.assert_frame_equal(pd.read_excel("summary.xlsx", engine="openpyxl"), study.summary, check_dtype=False)
    assert f"writes all {len(study.failures)}." in run("replay study")
    assert len(study.failures) == study.summary["n_failed"].max()
    run(f"replay study --scenario 1 --replicate {study.failures['replicate'][0]} --out failed.csv")
    assert pd.read_csv("failed.csv", skip_blank_lines=False).count().min() < 2
    assert [len(study.plot(where=where).axes[0].lines[1].get_xdata()) for where in ({}, {"missing.rate": 0.3})] == [
        2,
        1,
    ]


@pytest.mark.parametrize(
    "arguments", [["run", "absent.toml"], ["show", "."], ["run", "small.toml", "--out", "small.toml"]]
)
def test_errors_are_one_plain_message(config, arguments):
    result = CliRunner().invoke(app, arguments)
    assert (result.exit_code, result.stderr[:7], result.stderr.count("\n")) == (1, "Error: ", 1)


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
def test_after_ctrl_c_and_a_kill_the_same_command_gives_the_same_results(config, tmp_path):
    command = [sys.executable, "-m", "jaxmiss.cli", "run", config, "--no-report", "--replicates", "60000"]
    folder = tmp_path / "results" / "small"
    # Tests started in a shell's background ignore Ctrl-C, and a child would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for stop, code in [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)]:
        done, deadline = len(list(folder.glob("estimates/s*"))), time.monotonic() + 120
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            while len(list(folder.glob("estimates/s*"))) == done and time.monotonic() < deadline:
                time.sleep(0.002)
            process.send_signal(stop)
            assert "Traceback" not in process.communicate(timeout=60)[1]
        assert process.returncode == code
        assert not jm.open_study(folder).complete
    subprocess.run(command, check=True, capture_output=True)
    expected = jm.run_study(config, replicates=60_000).summary
    assert_reproduced(jm.open_study(folder).summary, expected)


def test_init_writes_a_valid_study_and_overwrites_nothing(config, tmp_path):
    assert CliRunner().invoke(app, ["init"]).exit_code == 0
    assert len(Plan("study.toml").scenarios) == 9
    assert "File exists" in CliRunner().invoke(app, ["init", config]).stderr
    assert (tmp_path / config).read_text() == STUDY


def test_help_imports_nothing_heavy():
    script = "import sys, jaxmiss.cli.main; print({'pandas', 'matplotlib', 'pyarrow', 'optax'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"
