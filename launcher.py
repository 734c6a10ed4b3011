"""The installed package's front door. The flat scripts lie beside it, and import each other by their plain names.

apt-ood train_apt --train DIR --output RUN
apt-ood run_all demo
"""

import os
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
SCRIPTS = (
    *("build_aux", "train_apt", "eval_glmcm", "report", "predict"),
    *("own_photos", "experiments", "show_regions", "make_demo", "benchmark"),
    *("train_aplgos", "eval_aplgos", "make_scenes"),
)


def main() -> None:
    script, *arguments = sys.argv[1:] or ["--help"]
    script = script.removesuffix(".py").removesuffix(".sh")
    if script == "run_all":
        os.execvpe("bash", ["bash", str(HERE / "run_all.sh"), *arguments], os.environ | {"PYTHON": sys.executable})
    if script in SCRIPTS:
        os.execv(sys.executable, [sys.executable, str(HERE / f"{script}.py"), *arguments])
    usage = f"usage: apt-ood SCRIPT [flags], where SCRIPT is run_all, {', '.join(SCRIPTS)}"
    if script not in ("-h", "--help"):
        sys.exit(usage)
    print(usage)


def __getattr__(name: str) -> Any:
    """`from apt_ood import Predictor`. It needs no datasets.py, so Hugging Face's `datasets` keeps its name."""
    if name != "Predictor":
        raise AttributeError(name)
    sys.path.insert(0, str(HERE))
    try:
        from predictor import Predictor
    finally:
        sys.path.remove(str(HERE))
    return Predictor
