import os
import signal
import subprocess
import sys

import pytest
from helpers import ROOT, command

from apt_ood.__main__ import MODULES


@pytest.mark.parametrize("script", MODULES)
@pytest.mark.parametrize(("flag", "status"), [("--help", 0), ("--mistyped", 2)])
def test_flags_are_answered_before_the_slow_imports(script, flag, status):
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    result = subprocess.run(
        [sys.executable, "-m", "apt_ood", script, flag], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == status and "argparse" in imported and not {"torch", "numpy"} & imported


def test_the_garbage_collector_is_back_on_for_the_work():
    program = (
        "from apt_ood.cli import *; before_imports(list); print(gc.isenabled()); run(lambda: print(gc.isenabled()))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT).split() == [b"False", b"True"]


def run_all(folder, *arguments):
    environment = os.environ | {"PYTHON": sys.executable}
    return subprocess.run(["bash", ROOT / "run_all.sh", *arguments], cwd=folder, env=environment, capture_output=True)


def test_run_all_stops_at_the_first_error(tmp_path):
    result = run_all(tmp_path, "demo", "--backbone", "absent.pt")
    assert result.returncode == 1 and result.stderr.count(b"absent.pt") == 1
    assert run_all(tmp_path, "tabel1").returncode == 2


def test_ctrl_c_during_the_imports_gives_no_traceback(training, tmp_path):
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    options = {
        "stderr": subprocess.PIPE,
        "text": True,
        "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    }
    with subprocess.Popen(
        command("train_apt.py", *training, "--output", tmp_path), env=environment, **options
    ) as process:
        next(line for line in process.stderr if "torch" in line)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read() and process.wait() == -signal.SIGINT
