import re
import shutil
import subprocess
import sys
import textwrap

import pytest
import torch
from helpers import CLASSES, ROOT, read_csv, read_log

from apt_ood.data.features import FeatureSource
from prompt_learner import PromptLearner


@pytest.fixture(scope="module")
def fork(tmp_path_factory):
    """A copy of the project with every recipe of docs/extending.md applied."""
    folder = tmp_path_factory.mktemp("fork")
    shutil.copytree(ROOT / "apt_ood", folder / "apt_ood")
    for script in ROOT.glob("*.py"):
        shutil.copy(script, folder)
    page = (ROOT / "docs/extending.md").read_text()
    for name, anchor, code in re.findall(r"```python\n# (\S+), (?:at the end|above the line: (.*))\n([^`]*)```", page):
        source = (folder / name).read_text()
        at = re.search(rf"^( *){re.escape(anchor)}$" if anchor else r"()\Z", source, re.MULTILINE)
        (folder / name).write_text(source[: at.start()] + textwrap.indent(code, at[1]) + source[at.start() :])
    return folder


def run_in(folder, *arguments):
    return subprocess.check_output([sys.executable, *map(str, arguments)], cwd=folder, text=True)


def test_the_recipes_give_what_they_say(fork, tiny, data, test_sets, model):
    """One step at a rate of 0, so the log is of the initial prompt on every photo's first view."""
    photos = ["--train", data / "train", "--aux", data / "aux", "--aux-batch-size=9", "--epochs=1", "--warmup-lr=0"]
    run_in(
        fork, "train_apt.py", *photos, *model, "--method=anchored", "--aux-loss=top", "--top-weight=2", "--output=run"
    )
    run_in(fork, "eval_glmcm.py", "run", *test_sets, "--output=out")
    learner, source = PromptLearner(tiny.text, CLASSES, seed=1).requires_grad_(False), FeatureSource(tiny)

    def cosines(batch):
        return (batch.features @ learner().T + batch.features @ learner.zero_shot.T) / 2

    (aux,) = source.stream([[(str(path), 0) for path in (data / "aux").rglob("*.png")]])
    expected = 2 * (100 * cosines(aux)[:, 1:]).softmax(dim=2).amax(dim=2).mean()
    assert read_log(fork / "run")[0]["aux"] == pytest.approx(expected.item(), abs=1e-4)

    rows = read_csv(fork / "out/scores.csv")
    tested = torch.cat(list(map(cosines, source.centre_views([row["path"] for row in rows], ""))))
    expected = [sum(sorted(max(region) for region in photo[1:])[-10:]) / 10 for photo in tested.tolist()]
    assert [float(row["best_regions"]) for row in rows] == pytest.approx(expected, abs=1e-5)
    assert [row["prediction"] for row in rows] == [CLASSES[index] for index in tested[:, 0].argmax(dim=1)]


def test_a_new_flag_leaves_finished_runs_finished(fork, training, run):
    assert "already finished" in run_in(fork, "train_apt.py", *training, "--output", shutil.copytree(run, fork / "old"))
    with pytest.raises(subprocess.CalledProcessError):
        run_in(fork, "train_apt.py", *training, "--top-weight=2", "--output=old")


def test_links_lead_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    links = [page.parent / link for page in pages for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links and [link for link in links if not link.exists()] == []
