import re
import shutil
import subprocess
import sys
import textwrap

from helpers import ROOT, read_csv, read_log


def test_the_examples_of_extending_work(training, test_sets, tmp_path):
    for script in ROOT.glob("*.py"):
        shutil.copy(script, tmp_path)
    page = (ROOT / "docs/extending.md").read_text()
    for name, anchor, code in re.findall(r"```python\n# (\S+), (?:at the end|above the line: (.*))\n([^`]*)```", page):
        source = (tmp_path / name).read_text()
        at = re.search(rf"^( *){re.escape(anchor)}$" if anchor else r"()\Z", source, re.MULTILINE)
        (tmp_path / name).write_text(source[: at.start()] + textwrap.indent(code, at[1]) + source[at.start() :])
    for arguments in (
        ["train_apt.py", *training, "--output=run"],
        ["eval_glmcm.py", "run", *test_sets, "--output=out"],
    ):
        subprocess.run([sys.executable, *map(str, arguments)], cwd=tmp_path, check=True)
    assert all(0.5 / 3 < row["top"] <= 0.5 for row in read_log(tmp_path / "run"))
    assert all(-1 <= float(row["max_cosine"]) <= 1 for row in read_csv(tmp_path / "out/scores.csv"))


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [page.parent / link for page in pages for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links and [link for link in links if not link.exists()] == []
