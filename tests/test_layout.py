"""The root holds what a researcher edits, and the package does without it."""

import ast
import subprocess
import sys
import tomllib

from helpers import ROOT

SCRIPTS = {path.stem for path in ROOT.glob("*.py")}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


def test_imports_go_from_tools_to_the_root_to_the_package():
    def imports(pattern):
        return {name for path in ROOT.glob(pattern) for name in imported_by(path)}

    assert len(SCRIPTS) <= 12 and "apt_ood" in imports("*.py") and "tools" not in imports("*.py")
    assert "torch" in imports("apt_ood/**/*.py") and not imports("apt_ood/**/*.py") & {*SCRIPTS, "tools"}


def test_the_wheel_lists_every_script():
    wheel = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    assert {f"{name}.py" for name in SCRIPTS} <= wheel["force-include"].keys()


def test_importing_the_package_takes_no_other_name():
    program = (
        "import sys, typing; old = {*sys.modules, *sys.path}; import apt_ood; print({*sys.modules, *sys.path} - old)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True) == "{'apt_ood'}\n"
