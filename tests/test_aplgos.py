import json
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import timm
import torch
from helpers import ROOT, call, command, draw_photo, read_csv, read_json, read_log, torchrun
from safetensors.torch import save_file
from scipy.stats import ks_2samp, multivariate_normal

import eval_aplgos
import train_aplgos
from apt_ood import runs
from apt_ood.errors import InputError
from apt_ood.objects.annotations import VOC_CLASSES, Scene, label_scenes, read_scenes, training_example
from apt_ood.objects.aplgos import Objective, Training, from_flags, new_detector
from apt_ood.objects.box_detector import timm_trunk
from apt_ood.objects.box_metrics import detection_quality
from apt_ood.objects.region_prompts import SENTENCES, RegionPrompts
from apt_ood.objects.virtual_outliers import ClassQueues, draw_tails, fit_gaussians
from tools import make_scenes

SMALL = """--trunk resnet10t --trunk-weights none --size 64 --fpn-width 8 --head-width 16 --proposals 16 --rois 16
--lr 0.001 --batch-size 3 --steps 12 --detector-steps 2 --prompt-steps 3 --queue 2 --prompt-queue 3 --save-every 1"""


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    call(make_scenes, "--output", folder, "--train", 15, "--test", 3)
    return folder


@pytest.fixture(scope="module")
def flags(scenes, model):
    return ["--train", scenes / "train.json", *SMALL.split(), *model]


@pytest.fixture(scope="module")
def detector_run(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("aplgos")
    call(train_aplgos, *flags, "--output", folder)
    return folder


def test_queues_keep_the_latest_of_each_class():
    generator, queues, everything = torch.Generator().manual_seed(0), ClassQueues(3, 4, 1), {0: [], 1: [], 2: []}
    for size in (2, 0, 20, 3, 5):
        vectors, labels = torch.rand(size, 1, generator=generator), torch.randint(2, (size,), generator=generator)
        queues.push(vectors, labels)
        for vector, label in zip(vectors, labels.tolist(), strict=True):
            everything[label].append(vector.item())
    assert [sorted(queues.vectors[n, :, 0].tolist()) for n in (0, 1)] == [sorted(everything[n][-4:]) for n in (0, 1)]
    assert not queues.are_full()
    queues.push(torch.zeros(4, 1), torch.full((4,), 2))
    assert queues.are_full()


def test_gaussians_equal_numpys():
    torch.manual_seed(0)
    vectors, noise = torch.randn(3, 20, 5) + torch.randn(3, 1, 5), torch.randn(20, 5)
    means, covariance = fit_gaussians(vectors, 0.1)
    np.testing.assert_allclose(means, vectors.numpy().mean(axis=1), atol=1e-6)
    pooled = np.mean([np.cov(each.T, bias=True) for each in vectors.numpy()], axis=0)
    np.testing.assert_allclose(covariance, pooled + 0.1 * np.eye(5), atol=1e-6)
    deviations = [row + noise[j].numpy() - each.mean(axis=0) for each in vectors.numpy() for j, row in enumerate(each)]
    np.testing.assert_allclose(
        fit_gaussians(vectors, 0, noise)[1], np.mean([np.outer(d, d) for d in deviations], 0), atol=1e-5
    )


def test_the_tail_is_distributed_as_the_lowest_of_all_draws():
    torch.manual_seed(0)
    generator, mean = np.random.default_rng(0), np.array([1.0, -2, 3, 0])
    root = generator.normal(size=(4, 4))
    gaussian = multivariate_normal(mean, root @ root.T, seed=generator)
    draws = gaussian.rvs((500, 10_000))
    slow = np.take_along_axis(draws, np.argsort(gaussian.logpdf(draws), axis=1)[:, :3, None], axis=1)
    fast = draw_tails(torch.tensor(mean).expand(2000, -1), torch.tensor(gaussian.cov), 10_000, 3).numpy()
    assert ks_2samp(slow.reshape(500, -1), fast.reshape(2000, -1)).pvalue.min() > 1e-3
    assert ks_2samp(gaussian.logpdf(slow), gaussian.logpdf(fast)).pvalue.min() > 1e-3


DETECTOR = {
    "cls": {"trunk", "fpn", "rpn", "box_head", "cls_score"},
    "reg": {"trunk", "fpn", "rpn", "box_head", "bbox_pred"},
}
FEATURES, IMPLICIT = {"trunk", "fpn", "box_head"}, {"descriptions", "tokens_of_box", "tokens_of_region"}


@pytest.mark.parametrize(
    ("variant", "phase", "expected"),
    [
        ("--method plain", 1, {}),
        ("--method aplgos", 1, {}),
        (
            "--method aplgos",
            2,
            {"align_id": {"project", *FEATURES, *IMPLICIT}, "loc_id": {"coordinate_decoder", *IMPLICIT}},
        ),
        (
            "--location explicit",
            2,
            {"align_id": {"project", "descriptions", *FEATURES}, "loc_id": {"coordinate_decoder", "descriptions"}},
        ),
        (
            "--method aplgos",
            3,
            {
                "align_ood": {"project", "noise"},
                "decision": {"decision_bias", "project", "noise", "cls_score", *FEATURES},
            },
        ),
        ("--method vos", 3, {"decision": {"decision", "energy_weights", "cls_score", *FEATURES}}),
    ],
)
def test_which_terms_reach_which_parameters(tiny, scenes, variant, phase, expected):
    torch.manual_seed(0)
    args = train_aplgos.parse_args(
        ["--train", str(scenes / "train.json"), "--output=.", *SMALL.split(), *variant.split()]
    )
    examples, classes = train_aplgos.read_data(args)
    prompts = (
        RegionPrompts(tiny.text, classes, SENTENCES, 16, args.location == "explicit")
        if args.method == "aplgos"
        else None
    )
    objective = Objective(from_flags(Training, vars(args)), new_detector(vars(args), 6, 64), prompts).train()
    objective.phase.fill_(phase)
    for queues in [module for module in objective.modules() if isinstance(module, ClassQueues)]:
        queues.vectors.uniform_()
    terms = objective(*map(list, zip(*(training_example(scene, False) for scene in examples[:4]), strict=True)))

    def part(name):
        words = name.replace("backbone.body", "trunk").split(".")
        return next(
            word
            for word in words
            if word not in ("detector", "boxes", "backbone", "roi_heads", "box_predictor", "prompts")
        )

    learned = {name: parameter for name, parameter in objective.named_parameters() if parameter.requires_grad}
    reached = {}
    for term, value in terms.items():
        gradients = torch.autograd.grad(value, list(learned.values()), retain_graph=True, allow_unused=True)
        reached[term] = {
            part(name) for name, each in zip(learned, gradients, strict=True) if each is not None and each.any()
        }
    assert reached == DETECTOR | expected


def test_a_prompt_learns_to_carry_its_box(tiny):
    torch.manual_seed(0)
    prompts = RegionPrompts(tiny.text, list("abcdefgh"), SENTENCES[:2], 16, explicit=False)
    optimizer, history = torch.optim.AdamW(prompts.parameters(), 2e-3), []
    for _ in range(100):
        _, loss = prompts(torch.rand(8, 16), torch.rand(8, 4))  # the features say nothing of the box
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history.append(loss.item())
    assert np.mean(history[-10:]) < 0.1  # the best constant answer has 0.2


def test_boxes_equal_torchvisions_own(detector_run, scenes):
    run = eval_aplgos.read_run(detector_run)
    detector = new_detector(run["flags"], 6, run["text_width"]).eval()
    detector.load_state_dict(run["state"])
    photo = eval_aplgos.load_photo(str(scenes / "test/synthetic-0.jpg"))[:, :100]
    with torch.no_grad():
        ours, theirs = detector.boxes.detect(photo), detector.boxes([photo])[0]
    assert len(ours["box"]) and torch.equal(ours["label"] + 1, theirs["labels"])
    torch.testing.assert_close((ours["box"], ours["probability"]), (theirs["boxes"], theirs["scores"]))


def test_training_goes_through_the_phases_and_evaluation_reports(detector_run, flags, scenes, tmp_path):
    phases = [row["phase"] for row in read_log(detector_run)]
    assert phases == sorted(phases) and phases.count(2) == 3 and phases[0] == 1 and phases[-1] == 3
    for method in ("vos", "plain"):
        call(train_aplgos, *flags, "--method", method, "--output", tmp_path / method)
    sets = ["--id", scenes / "test.json", "--ood", scenes / "unknown"]
    call(eval_aplgos, detector_run, tmp_path / "vos", tmp_path / "plain", *sets, "--output", tmp_path / "out")
    results, boxes = read_json(tmp_path / "out/results.json"), read_csv(tmp_path / "out/boxes.csv")
    assert [row["method"] for row in results] == ["APLGOS", "VOS", "plain"]
    for row in results:
        inside = [box["known"] == "true" for box in boxes if (box["run"], box["set"]) == (row["run"], "id")]
        outside = [box["known"] == "true" for box in boxes if (box["run"], box["set"]) == (row["run"], "unknown")]
        assert (len(inside), len(outside)) == (row["n_id"], row["n_ood"])
        assert not outside or (np.mean(inside) >= 0.95 and 100 * np.mean(outside) == pytest.approx(row["fpr95"]))
    assert results[0]["n_ood"] and list((tmp_path / "out").glob("*.png"))


def test_a_run_that_never_reaches_phase_3_is_not_called_finished(flags, tmp_path):
    with pytest.raises(InputError, match="--queue 500 may not fill"):
        call(train_aplgos, *flags, "--queue", 500, "--output", tmp_path)
    assert not list(tmp_path.iterdir())
    with pytest.raises(InputError, match="phase III never began.*--queue"):
        call(train_aplgos, *flags, "--rois", 3, "--output", tmp_path)  # a quarter of them, so none, is foreground
    assert not (tmp_path / "detector.pt").exists()


def test_a_killed_run_resumes_to_the_same_detector(detector_run, flags, tmp_path):
    process = subprocess.Popen(command("train_aplgos.py", *flags, "--output", tmp_path))
    while process.poll() is None and not ((tmp_path / "log.jsonl").exists() and read_log(tmp_path)[-1]["phase"] > 1):
        time.sleep(0.002)
    process.kill()
    assert process.wait() == -9 and not (tmp_path / "detector.pt").exists()
    call(train_aplgos, *flags, "--output", tmp_path)
    torch.testing.assert_close(*(runs.load(folder / "detector.pt")["state"] for folder in (tmp_path, detector_run)))


def test_two_processes(flags, scenes, tmp_path):
    torchrun("train_aplgos.py", *flags, "--output", tmp_path / "run")
    assert {row["phase"] for row in read_log(tmp_path / "run")} == {1, 2, 3}
    scoring = [tmp_path / "run", "--id", scenes / "test.json", "--ood", scenes / "unknown.json", "--pictures", 0]
    scoring += ["--device", "cpu"]
    torchrun("eval_aplgos.py", *scoring, "--output", tmp_path / "two")
    call(eval_aplgos, *scoring, "--output", tmp_path / "one")
    one, two = ([float(row["score"]) for row in read_csv(tmp_path / name / "boxes.csv")] for name in ("one", "two"))
    assert one and one == pytest.approx(two, abs=1e-4)


def test_map_and_the_box_threshold():
    scenes = [Scene("", boxes=[[0, 0, 10, 10], [20, 20, 40, 40]], labels=[0, 1], crowds=[False, False])]
    boxes = np.array([[0, 0, 10, 10], [50, 50, 60, 60], [20, 20, 40, 40]])
    found = {"box": boxes, "label": np.array([0, 1, 1]), "probability": np.array([0.8, 0.9, 0.4])}
    assert detection_quality(scenes, [found], 3) == pytest.approx({"map": 75, "map50": 75, "box_threshold": 0.6})


@pytest.mark.parametrize("name", ["resnet18", "regnetx_040"])
def test_trunk_weights_from_a_file(tmp_path, name):
    state = timm.create_model(name).state_dict()
    save_file(state, tmp_path / "weights.safetensors")
    trunk = timm_trunk(name, str(tmp_path / "weights.safetensors"))
    assert all(torch.equal(value, state[key]) for key, value in trunk.state_dict().items())
    assert [each.shape[-1] for each in trunk(torch.zeros(2, 3, 64, 64))] == [16, 8, 4, 2]
    assert not next(trunk.parameters()).requires_grad and any(each.requires_grad for each in trunk.parameters())
    with pytest.raises(InputError, match="--trunk-weights"):
        timm_trunk("resnet50", str(tmp_path / "weights.safetensors"))


def voc(folder, name="sofa", box=(3, 5, 20, 30), size=40):
    draw_photo(folder / "JPEGImages/a.jpg")
    edges = "".join(
        f"<{edge}>{value}</{edge}>" for edge, value in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
    )
    item = f"<object><name>{name}</name><bndbox>{edges}</bndbox><part><name>hand</name></part></object>"
    (folder / "Annotations").mkdir(exist_ok=True)
    (folder / "Annotations/a.xml").write_text(
        f"<annotation><size><width>{size}</width><height>40</height></size>{item}</annotation>"
    )
    return folder


def coco(folder, **changes):
    item = {"image_id": 7, "category_id": 3, "bbox": [2, 4, 18, 26]} | changes
    contents = {
        "images": [{"id": 7, "file_name": "a.jpg"}],
        "annotations": [item],
        "categories": [{"id": 3, "name": "couch"}],
    }
    (folder / "set.json").write_text(json.dumps(contents), encoding="utf-8-sig")
    return [folder / "set.json", folder / "JPEGImages"]


def labelled(paths):
    scenes, _ = read_scenes(paths)
    label_scenes(scenes, VOC_CLASSES)
    return scenes


def test_voc_and_coco_give_the_same_boxes(tmp_path):
    (voc(tmp_path) / "ImageSets/Main").mkdir(parents=True)
    (tmp_path / "ImageSets/Main/train.txt").write_text("a\r\n")
    for paths in ([tmp_path], [tmp_path / "ImageSets/Main/train.txt"], coco(tmp_path)):
        (scene,) = labelled(paths)
        assert (scene.boxes, scene.labels) == ([[2, 4, 20, 30]], [VOC_CLASSES.index("couch")])
    (photo, target), (mirrored, flipped) = (training_example(scene, flip) for flip in (False, True))
    assert flipped["boxes"].tolist() == [[20, 4, 38, 30]] and torch.equal(
        photo[:, :, 2:20], mirrored[:, :, 20:38].flip(2)
    )


def test_bad_annotations_are_named(tmp_path):
    for changes in (
        {"name": "unicorn"},
        {"box": (9, 5, 3, 30)},
        {"box": (9, 5, 9, 30)},
        {"box": (50, 5, 60, 9)},
        {"box": "abcd"},
        {"size": 99},
    ):
        with pytest.raises(InputError, match="a.xml"):
            labelled([voc(tmp_path, **changes)])
    for changes in ({"category_id": 4}, {"image_id": 8}, {"bbox": [1, 1, 0, 5]}, {"bbox": [1]}):
        with pytest.raises(InputError, match="set.json"):
            labelled(coco(tmp_path, **changes))
    shutil.rmtree(voc(tmp_path) / "JPEGImages")
    with pytest.raises(InputError, match="a.xml: the photo .* is missing"):
        labelled([tmp_path])


def test_the_apt_scripts_import_none_of_it():
    program = "import sys, experiments, tools.own_photos; sys.exit('apt_ood.objects' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == 0
