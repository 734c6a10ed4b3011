"""The command `apt-ood SCRIPT`. It gives the script a process of its own, in which `datasets` is our datasets.py."""

import os
import sys
from pathlib import Path

STAGES = ("build_aux", "train_apt", "eval_glmcm", "report", "predict", "experiments", "train_aplgos", "eval_aplgos")
TOOLS = ("own_photos", "domains", "show_regions", "make_demo", "make_scenes", "benchmark")
MODULES = {name: name for name in STAGES} | {name: f"tools.{name}" for name in TOOLS}


def main() -> None:
    package = Path(__file__).parent
    root = package / "_scripts" if (package / "_scripts").is_dir() else package.parent  # a wheel, or a checkout
    script, *arguments = sys.argv[1:] or ["--help"]
    script = script.removesuffix(".py").removesuffix(".sh")
    if script == "run_all":
        os.execvpe("bash", ["bash", str(root / "run_all.sh"), *arguments], os.environ | {"PYTHON": sys.executable})
    if script in MODULES:  # -P: nothing is imported from the user's folder
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))
        os.execv(sys.executable, [sys.executable, "-P", "-m", MODULES[script], *arguments])
    usage = f"usage: apt-ood SCRIPT [flags], where SCRIPT is run_all, {', '.join(MODULES)}"
    if script not in ("-h", "--help"):
        sys.exit(usage)
    print(usage)


if __name__ == "__main__":
    main()
