import math
import os
import resource
import shutil
import subprocess
import sys
import time
from collections import Counter

import pytest
import torch
from helpers import (
    call,
    command,
    context_of,
    draw_photo,
    launch,
    needs_cuda,
    read_csv,
    read_json,
    read_log,
    snapshot,
    torchrun,
)
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

import eval_glmcm
import losses
import train_apt
from apt_ood import runs
from apt_ood.clip.backbone import load_backbone
from apt_ood.data.features import FeatureSource, as_batch
from apt_ood.errors import InputError
from datasets import Schedule
from methods import METHODS, IdBatch, step_losses
from prompt_learner import PromptLearner


def flags(*extra):
    return train_apt.settings(**train_apt.parse_flags(list(map(str, extra))))


def test_defaults_are_the_papers():
    apt, idlike = flags(), flags("--method", "idlike")
    assert (apt.epochs, apt.batch_size, apt.aux_batch_size, apt.n_ctx, apt.lr) == (25, 32, 64, 16, 0.002)
    assert (apt.epsilon, apt.alpha, apt.beta, apt.ood_weight) == (0.4, 0.6, 0.2, 0.25)
    assert (idlike.epochs, idlike.batch_size, idlike.crops, idlike.kept_crops, idlike.lr) == (3, 1, 256, 32, 0.005)


def test_learning_rate_is_a_warm_up_and_then_torchs_cosine():
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.002)
    cosine, expected = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 25), [1e-5]
    for _ in range(24):
        expected += cosine.get_last_lr()
        optimizer.step()
        cosine.step()
    assert [METHODS["sct"].learning_rate(flags(), epoch) for epoch in range(25)] == pytest.approx(expected)


def test_every_draw_is_a_new_view_unless_views_cycle():
    def draws(crops=1, views=None):
        schedule = Schedule(list("abcde"), list("xyz"), 2, 7, crops, views, seed=1)
        return Counter(draw for step in range(6) for draw in schedule.id_requests(step) + schedule.aux_requests(step))

    assert len(draws()) == 6 * (2 + 7)
    assert len(draws(crops=8)) == 6 * (2 * 8 + 7)
    assert {view for _, view in draws(views=2)} == {0, 1}


def test_training_equals_a_plain_loop(tiny, data, model, tmp_path):
    """One full batch a step, so that the order of the photos does not matter."""
    sizes = ["--epochs", 3, "--aux-batch-size", 9, "--beta", 0]
    call(train_apt, "--train", data / "train", "--aux", data / "aux", *sizes, *model, "--output", tmp_path)
    prompt = PromptLearner(tiny.text, ["cat", "dog", "sea lion"], seed=1)
    start, velocity = prompt.ctx.detach().clone(), 0
    for view, rate in enumerate([1e-5, 0.002, 0.001 * (1 + math.cos(math.pi / 3))]):
        requests = [[(str(path), view) for path in sorted((data / name).rglob("*.png"))] for name in ("train", "aux")]
        inside, aux = (100 * batch.features @ prompt().T for batch in FeatureSource(tiny).stream(requests))
        loss = losses.sct(inside[:, 0], inside[:, 1:], torch.arange(12) // 4, 1, 0.25)
        loss = loss + losses.apt(aux[:, 0], aux[:, 1:], 0.4, 0.6, 0, torch.Generator())
        velocity = 0.9 * velocity + torch.autograd.grad(loss, prompt.ctx)[0] + 5e-4 * prompt.ctx.data
        prompt.ctx.data -= rate * velocity
    assert (context_of(tmp_path) - prompt.ctx).norm() < 1e-3 * (start - prompt.ctx).norm()


def test_the_run_folder(run, data):
    assert sorted(os.listdir(run)) == ["aux_photos.txt", "log.jsonl", "prompt.pt", "run.json", "train_photos.txt"]
    stored = torch.load(run / "prompt.pt", weights_only=True)
    assert (stored["format"], stored["class_names"]) == (2, ["cat", "dog", "sea_lion"])
    assert read_json(run / "run.json")["versions"]["torch"] == torch.__version__.partition("+")[0]
    assert [(row["epoch"], row["loss"]) for row in read_log(run)] == [
        (number, pytest.approx(row["id"] + row["aux"], abs=1e-4)) for number, row in enumerate(read_log(run), 1)
    ]


def test_the_seed_decides_the_prompt(training, run, tmp_path):
    lists = ["--train", run / "train_photos.txt", "--aux", run / "aux_photos.txt"]
    call(train_apt, *training, *lists, "--output", tmp_path / "same")
    call(train_apt, *training, "--seed", 2, "--output", tmp_path / "other")
    assert torch.equal(context_of(tmp_path / "same"), context_of(run))
    assert not torch.allclose(context_of(tmp_path / "other"), context_of(run), atol=1e-3)


def test_every_method_gives_a_prompt_of_its_own(training, tmp_path):
    variants = [f"--method {name}" for name in ("sct", "locoop", "coop", "gallop", "lsn", "idlike --crops 8")]
    variants += [f"--aux-loss {name}" for name in ("foreground", "oe", "energy")]
    variants += ["--epsilon 0", "--epsilon 1", "--alpha 0", "--beta 0", "--aux-batch-size 1", "--aux-batch-size 40"]
    contexts = set()
    for index, variant in enumerate(variants):
        call(train_apt, *training, *variant.split(), "--output", tmp_path / str(index))
        contexts.add(context_of(tmp_path / str(index)).numpy().tobytes())
    assert len(contexts) == len(variants)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--top-k", 3], "--top-k 3 must be below"),
        (["--method", "mine"], "--method mine is not one of"),
        (["--aux-loss", "mine"], "--aux-loss mine is not one of"),
        (["--shots", 5], "--shots 5"),
        (["--n-ctx", 80], "too long"),
        (["--aux", "nowhere"], "nowhere does not exist"),
        (["--device", "cuda:99"], "--device"),
    ],
)
def test_bad_flags_write_nothing(training, tmp_path, extra, message):
    with pytest.raises(InputError, match=message):
        call(train_apt, *training, *extra, "--output", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_loss_that_is_not_finite_keeps_the_last_good_epoch(training, tmp_path):
    with pytest.raises(InputError, match="not finite in epoch 2.*--lr"):
        call(train_apt, *training, "--lr", 1e38, "--output", tmp_path)
    assert len(runs.load(tmp_path / "progress.pt")["log"]) == 1 and not (tmp_path / "prompt.pt").exists()


def test_a_finished_run_is_skipped_and_never_overwritten(training, data, other_weights, tmp_path, capsys):
    train = shutil.copytree(data / "train", tmp_path / "train")
    same = [*training, "--train", train, "--output", tmp_path / "run"]
    call(train_apt, *same)
    before = snapshot(tmp_path)
    call(train_apt, *same, "--class-chunk", 2)
    assert "already finished" in capsys.readouterr().out
    with pytest.raises(InputError, match="--seed was 1"):
        call(train_apt, *same, "--seed", 2)
    with pytest.raises(InputError, match="other backbone"):
        call(train_apt, *same, "--backbone", other_weights)
    with pytest.raises(InputError, match="holds other files"):
        call(train_apt, *same, "--output", tmp_path)
    assert snapshot(tmp_path) == before
    shutil.copy(data / "val/cat/cat_0.png", train / "cat/cat_0.png")
    with pytest.raises(InputError, match="other training photos"):
        call(train_apt, *same)


def test_a_run_is_known_by_the_content_of_its_photos(training, data, tmp_path, capsys):
    project = tmp_path / "project"
    shutil.copytree(data / "train", project / "train")
    for name in ("a", "b"):
        Image.open(draw_photo(tmp_path / f"{name}.png")).save(project / f"{name}.bmp")

    def train():
        call(
            train_apt, *training, "--train", project / "train", "--aux", project / "a.bmp", "--output", project / "run"
        )

    train()
    project = project.rename(tmp_path / "renamed")
    train()
    assert "already finished" in capsys.readouterr().out
    assert (project / "a.bmp").stat().st_size == (project / "b.bmp").stat().st_size
    (project / "b.bmp").replace(project / "a.bmp")
    with pytest.raises(InputError, match="other auxiliary photos"):
        train()


def test_rows_that_are_not_laid_out_by_class_are_refused(tiny):
    class Stacked(PromptLearner):
        def forward(self):
            return torch.cat([super().forward(), self.zero_shot])

    with pytest.raises(ValueError, match="3 classes, rows, width"):
        Stacked(tiny.text, list("abc")).encode(100)


def test_damaged_and_overlapping_auxiliary_photos(training, data, tmp_path, capsys):
    aux = shutil.copytree(data / "aux", tmp_path / "aux")
    (aux / "broken.jpg").write_text("not a photo")
    shutil.copy(data / "train/cat/cat_0.png", aux / "copy.png")
    call(train_apt, *training, "--aux", aux, "--aux-batch-size", 11, "--output", tmp_path / "run")
    warnings = capsys.readouterr().err
    assert "broken.jpg" in warnings and "1 of 11 auxiliary" in warnings and f"overlap: {aux / 'copy.png'}" in warnings
    assert [row["aux_skipped"] for row in read_log(tmp_path / "run")] == [2, 2, 2]


def test_a_damaged_id_photo_is_a_short_error(training, data, tmp_path):
    train = shutil.copytree(data / "train", tmp_path / "train")
    (train / "dog/broken.jpg").write_text("not a photo")
    result = launch("train_apt.py", *training, "--train", train, "--output", tmp_path / "run")
    assert result.returncode == 1 and "broken.jpg" in result.stderr and len(result.stderr.splitlines()) == 1


def test_a_killed_run_resumes_to_the_same_prompt(training, tmp_path):
    long = [*training, "--epochs", 40]
    call(train_apt, *long, "--output", tmp_path / "unbroken")
    broken, log = [*long, "--cache", tmp_path / "cache", "--output", tmp_path / "broken"], tmp_path / "broken/log.jsonl"
    for epochs, delay in [(3, 0), (12, 0.013)]:
        process = subprocess.Popen(command("train_apt.py", *broken))
        while process.poll() is None and not (log.exists() and len(read_log(log.parent)) >= epochs):
            time.sleep(0.002)
        time.sleep(delay)
        process.kill()
        assert process.wait() == -9 and not (tmp_path / "broken/prompt.pt").exists()
    call(train_apt, *broken)
    assert torch.equal(context_of(tmp_path / "broken"), context_of(tmp_path / "unbroken"))
    assert [row["loss"] for row in read_log(log.parent)] == [row["loss"] for row in read_log(tmp_path / "unbroken")]


@pytest.mark.parametrize("method", ["idlike", "gallop", "lsn"])
def test_every_optimiser_resumes(training, tmp_path, monkeypatch, method):
    same, save = [*training, "--method", method, "--crops", 4, "--epochs", 4, "--prompt-only"], runs.save_progress
    call(train_apt, *same, "--output", tmp_path / "unbroken")
    monkeypatch.setattr(runs, "save_progress", lambda *args, **parts: sys.exit(save(*args, **parts)))
    for _ in range(4):
        with pytest.raises(SystemExit):
            call(train_apt, *same, "--output", tmp_path / "broken")
    call(train_apt, *same, "--output", tmp_path / "broken")
    assert torch.equal(*(runs.read_run(tmp_path / name).text_features for name in ("unbroken", "broken")))


def test_a_full_disk_loses_nothing(training, run, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, 12_000))  # room for the lists, not for a checkpoint

    same = [*training, "--cache", tmp_path / "cache", "--output", tmp_path / "run"]
    result = launch("train_apt.py", *same, preexec_fn=limit_file_size)
    assert result.returncode == 1 and "could not write" in result.stderr and "Traceback" not in result.stderr
    assert not [name for name in os.listdir(tmp_path / "run") if name.endswith((".tmp", ".pt"))]
    call(train_apt, *same)
    assert torch.equal(context_of(tmp_path / "run"), context_of(run))


def test_two_processes_give_the_single_process_prompt_and_scores(training, run, data, test_sets, model, tmp_path):
    torchrun("train_apt.py", *training, "--output", tmp_path / "run")  # batches of 5 and 7
    torch.testing.assert_close(context_of(tmp_path / "run"), context_of(run), atol=1e-5, rtol=0)
    scoring = [run, *test_sets, data / "aux/mug/mug_0.png", *model]  # sets of 21, 5, 6 and 1
    torchrun("eval_glmcm.py", *scoring, "--output", tmp_path / "two")
    call(eval_glmcm, *scoring, "--output", tmp_path / "one")
    for one, two in zip(*(read_csv(tmp_path / name / "scores.csv") for name in ("one", "two")), strict=True):
        assert (one["path"], one["prediction"]) == (two["path"], two["prediction"])
        assert float(one["glmcm"]) == pytest.approx(float(two["glmcm"]), abs=1e-5)


@needs_cuda
def test_cuda_trains_as_the_cpu_does(training, tmp_path):
    for device in ("cpu", "cuda"):  # without pairs, which each device draws in its own way
        flags = ["--beta", 0, "--device", device, "--precision", "float32", "--cache", tmp_path / f"cache-{device}"]
        call(train_apt, *training, *flags, "--output", tmp_path / device)
    torch.testing.assert_close(context_of(tmp_path / "cuda"), context_of(tmp_path / "cpu"), atol=1e-3, rtol=0)


class NoWaiting(TorchDispatchMode):
    """Refuses the operators that would make the host wait for a GPU: their result or its shape needs the data."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        if operator is torch.ops.aten.index.Tensor:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        assert not waits, operator
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("aux_loss", ["apt", "foreground", "oe", "energy"])
def test_no_operator_of_a_step_needs_its_data_on_the_host(tiny, method, aux_loss):
    args = flags("--top-k", 1, "--method", method, "--aux-loss", aux_loss, "--crops", 2)
    own = METHODS[method]
    learner = own.prompt(tiny.text, list("abc"), class_chunk=2, **own.prompt_options(args, tiny))
    pixels, labels = torch.zeros(4, 32, 32, 3, dtype=torch.uint8), torch.arange(2)
    assert len(learner.zero_shot) == 3  # made once, before the steps
    with NoWaiting():
        learner.set_turn(0)
        prompt = learner.encode(100)
        features = prompt.features(as_batch(tiny.image.encode(pixels, True, False, own.patches), [], {}))
        inputs = features[:, :1] if method == "idlike" else features[:2]
        terms, _ = step_losses(args, IdBatch(prompt, learner.zero_shot, inputs, labels, torch.Generator()), features)
        sum(terms.values()).backward()
        with pytest.raises(AssertionError):
            features[features > 0]
    assert learner.ctx.grad.any()


@needs_cuda
def test_a_cuda_step_never_waits_for_the_device(weights):
    backbone = load_backbone(str(weights), "cuda")
    prompt, generator = PromptLearner(backbone.text, list("abc")), torch.Generator("cuda")
    pixels, labels = torch.zeros(3, 32, 32, 3, dtype=torch.uint8, device="cuda"), torch.arange(3, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        features = backbone.image(pixels)
        batch = IdBatch(prompt.encode(100), None, features, labels, generator)
        terms, _ = step_losses(flags("--top-k", 1), batch, features)
        sum(terms.values()).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert prompt.ctx.grad.isfinite().all()
