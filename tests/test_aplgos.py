import math
import subprocess
import sys
import time

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import ROOT, SMALL_DETECTOR, call, command, read_csv, read_json, read_log, torchrun
from safetensors.torch import save_file
from scipy.stats import ks_2samp, multivariate_normal
from torchvision.transforms.functional import normalize

import eval_aplgos
import train_aplgos
from apt_ood import processes, runs
from apt_ood.errors import InputError
from apt_ood.objects import box_detector
from apt_ood.objects.aplgos import Objective, Training, from_flags, new_detector
from apt_ood.objects.box_detector import BoxDetector, Regions, Shape, timm_trunk
from apt_ood.objects.box_metrics import detection_quality
from apt_ood.objects.finding import read_run
from apt_ood.objects.region_prompts import SENTENCES, RegionPrompts
from apt_ood.objects.sets.scenes import Scene, load_photo, training_example
from apt_ood.objects.virtual_outliers import ClassQueues, draw_tails, fit_gaussians
from tools import make_scenes


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    call(make_scenes, "--output", folder, "--train", 15, "--test", 3)
    return folder


@pytest.fixture(scope="module")
def flags(scenes, model):
    return ["--train", scenes / "train.json", *SMALL_DETECTOR, *model]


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
        ["--train", str(scenes / "train.json"), "--output=.", *SMALL_DETECTOR, *variant.split()]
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
    objective.advance(0)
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
    run = read_run(detector_run)
    detector = new_detector(run["flags"], 6, run["text_width"]).eval()
    detector.load_state_dict(run["state"])
    photo = load_photo(str(scenes / "test/synthetic-0.jpg"))[:, :100]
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
    with pytest.raises(InputError, match="--trunk-weights"):
        timm_trunk("resnet50", str(tmp_path / "weights.safetensors"))


@pytest.mark.parametrize(
    ("name", "frozen", "trained"),
    [
        ("resnet18", "layer1.1.conv2", "layer2.0.conv1"),
        ("regnetx_002", "s1.b1.conv3.conv", "s2.b1.conv1.conv"),
        ("efficientnet_b0", "blocks.1.1.conv_pwl", "blocks.2.0.conv_pw"),
        ("mobilenetv3_large_100", "blocks.1.1.conv_pwl", "blocks.2.0.conv_pw"),
        ("densenet121", "features_denseblock1.denselayer6.conv2", "features_transition1.conv"),
    ],
)
def test_the_stem_and_the_first_stage_are_frozen_and_no_more(name, frozen, trained):
    trunk = timm_trunk(name, "none")
    learns = [each.weight.requires_grad for each in trunk.modules() if isinstance(each, torch.nn.Conv2d)]
    assert learns == sorted(learns) and not trunk.get_parameter(f"{frozen}.weight").requires_grad
    assert trunk.get_parameter(f"{trained}.weight").requires_grad


def test_a_trunk_gets_its_own_pixel_statistics_unless_it_was_stored_without():
    boxes, photo, seen = (
        BoxDetector(Shape("tf_efficientnet_b0.ap_in1k", 64, 8, 8, 4, 4), 1, "none"),
        torch.rand(3, 64, 64),
        [],
    )
    boxes.eval().backbone.body.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
    boxes.detect(photo)
    boxes.load_state_dict({name: each for name, each in boxes.state_dict().items() if name != "backbone.pixels"})
    boxes.detect(photo)
    torch.testing.assert_close(seen, [2 * photo - 1, normalize(photo, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])])


def small_objective(tiny, method, phase, seed=0):
    torch.manual_seed(seed)
    args = train_aplgos.parse_args(["--train=.", "--output=.", *SMALL_DETECTOR, "--method", method, "--outliers=2"])
    prompts = RegionPrompts(tiny.text, list("abc"), SENTENCES, 16, False) if method == "aplgos" else None
    objective = Objective(from_flags(Training, vars(args)), new_detector(vars(args), 3, 64), prompts)
    objective.phase.fill_(phase)
    for queues in [module for module in objective.modules() if isinstance(module, ClassQueues)]:
        queues.vectors.normal_()
    objective.advance(0)
    return objective, Regions(3 * torch.randn(5, 16), torch.tensor([0, 2, 1, 2, 0]), torch.rand(5, 4))


def odds(detector, feature, prompts):
    return [math.exp(F.cosine_similarity(detector.project(feature), each, dim=0) / 0.07) for each in prompts]


@torch.no_grad()
def test_the_alignment_and_decision_losses_equal_plain_loops(tiny):
    objective, regions = small_objective(tiny, "aplgos", 2)
    loss, detector = objective.align_known(regions)["align_id"], objective.detector
    rows = [odds(detector, feature, objective.newest_prompts) for feature in regions.features]
    expected = np.mean([-math.log(row[label] / sum(row)) for row, label in zip(rows, regions.labels, strict=True)])
    assert loss == pytest.approx(0.2 * expected, rel=1e-4)

    objective, regions = small_objective(tiny, "aplgos", 3)
    detector, prompts = objective.detector, objective.virtual_prompts()
    objective.virtual_prompts, means = lambda: prompts, objective.prompt_queues.vectors.mean(dim=1)

    def margin(feature):
        return sum(odds(detector, feature, means)) / sum(odds(detector, feature, prompts))

    def is_known(feature):
        ratio = margin(feature) * detector.boxes.class_logits(feature[None]).exp().sum() * detector.decision_bias.exp()
        return ratio.double() / (1 + ratio.double())

    terms = objective.align_unknown(regions)
    background = np.mean([-math.log(1 / (1 + margin(each))) for each in objective.virtual])
    real = np.mean([-math.log(is_known(each)) for each in regions.features])
    virtual = np.mean([-math.log(1 - is_known(each)) for each in objective.virtual])
    assert [terms["align_ood"], terms["decision"]] == pytest.approx(
        [0.1 * background, 0.05 * (real + virtual)], rel=1e-3
    )


@pytest.mark.parametrize("seed", range(4))
def test_vos_raises_the_energy_of_real_regions_whatever_the_seed(tiny, seed):
    objective, regions = small_objective(tiny, "vos", 3, seed)
    detector, logits = objective.detector, []
    detector.boxes.roi_heads.box_predictor.cls_score.register_forward_hook(lambda *args: logits.append(args[2]))
    loss = objective.vos(regions)["decision"]
    sums = (logits[0][:, 1:].exp() * detector.energy_weights).sum(dim=1).tolist()
    expected = [-math.log((each if at < 5 else 1) / (1 + each)) for at, each in enumerate(sums)]
    assert loss.item() == pytest.approx(0.1 * np.mean(expected), rel=1e-4)
    assert torch.autograd.grad(loss, logits)[0].sum(dim=1).sign().tolist() == [-1] * 5 + [1] * 6


@pytest.mark.parametrize(("width", "least", "most"), [(4, 2, 3), (1024, 1, 1.15)])
def test_why_the_decision_loss_stays_near_chance(width, least, most):
    """Along any one direction, such as a logit's, the tails of a wide Gaussian spread hardly more than its bulk."""
    torch.manual_seed(0)
    assert least < draw_tails(torch.zeros(500, width), torch.eye(width).double(), 10_000, 1).std() < most


@torch.no_grad()
def test_the_stored_score_hangs_on_no_single_draw(tiny):
    objective, regions = small_objective(tiny, "aplgos", 3)
    detector, many, single = objective.detector, [], []
    for _ in range(10):
        objective.finish()
        many.append(detector.score(regions.features))
        single.append(detector.decide(regions.features, objective.virtual_prompts()))
    assert torch.stack(many).std(dim=0).mean() < 0.3 * torch.stack(single).std(dim=0).mean()


def test_sharing_the_prompts_leaves_the_live_ones_alone(tiny, monkeypatch):
    objective, regions = small_objective(tiny, "aplgos", 2)
    objective.align_known(regions)
    objective.waiting, before = [(torch.zeros(5, 20), regions.labels)], objective.newest_prompts.clone()
    monkeypatch.setattr(processes, "from_first", lambda tensor: tensor.fill_(7))
    objective.end_step()
    assert torch.equal(objective.newest_prompts, before) and (objective.prompt_queues.vectors[:, 0] == 7).all()


def test_phase_2_has_the_full_rate_and_vos_keeps_its_schedule():
    aplgos, vos = (train_aplgos.parse_args(["--train=.", "--output=.", "--method", each]) for each in ("aplgos", "vos"))
    last = train_aplgos.detector_steps(aplgos) + aplgos.prompt_steps - 1
    assert train_aplgos.learning_rate(aplgos, last) == aplgos.lr and train_aplgos.detector_steps(vos) == 12_000


def test_micro_batches_add_up_to_the_batch(scenes, monkeypatch, tmp_path):
    """On a loss that draws nothing at random."""
    args = train_aplgos.parse_args(["--train", str(scenes / "train.json"), "--output", str(tmp_path), *SMALL_DETECTOR])
    examples, gradients = train_aplgos.read_data(args)[0], []
    args.method, args.steps, args.batch_size, args.max_norm = "plain", 1, 5, 1e9

    def losses(self, photos, targets):
        loss = self.backbone(torch.stack(photos))["1"].square().mean()
        return {"cls": loss}, Regions(torch.zeros(0, 16), torch.zeros(0, dtype=torch.long), torch.zeros(0, 4))

    monkeypatch.setattr(BoxDetector, "losses", losses)
    for args.micro_batch in (2, 5):
        args.output = tmp_path / str(args.micro_batch)
        torch.manual_seed(0)
        objective = Objective(from_flags(Training, vars(args)), new_detector(vars(args), 6, 0), None)
        train_aplgos.train(args, objective, examples, torch.device("cpu"))
        gradients.append(torch.cat([each.grad.flatten() for each in objective.parameters() if each.grad is not None]))
    torch.testing.assert_close(*gradients)
    shapes = [(torch.empty(3, *shape), {}) for shape in [(2, 4), (4, 2), (2, 3), (3, 2)]]
    assert [[each.shape[1] for each, _ in part] for part in train_aplgos.micro_batches(shapes, 2)] == [[4, 3], [2, 2]]


def test_mixed_precision_keeps_the_losses(scenes, monkeypatch):
    args = train_aplgos.parse_args(["--train", str(scenes / "train.json"), "--output=.", *SMALL_DETECTOR])
    photo, target = training_example(train_aplgos.read_data(args)[0][0], False)
    boxes, totals = new_detector(vars(args), 6, 64).boxes.train(), []
    for is_mixed in (False, True):
        monkeypatch.setattr(box_detector, "mixes_precision", lambda _, is_mixed=is_mixed: is_mixed)
        torch.manual_seed(0)
        totals.append(sum(boxes.losses([photo], [target])[0].values()))
    totals[1].backward()
    assert totals[0] != totals[1] and totals[1].item() == pytest.approx(totals[0].item(), rel=0.1)


def training_gb(photos):
    """On the meta device, in float32 and at the largest padded size: weights, AdamW's state and what backward keeps."""
    with torch.device("meta"):
        boxes, kept = new_detector(train_aplgos.default_flags(), 20, 512).boxes.train(), {}

        def keep(tensor):
            kept[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            boxes.rpn.head(list(boxes.backbone(torch.empty(photos, 3, 800, 1344)).values()))
            boxes.roi_heads.box_head(torch.empty(photos * 512, 256, 7, 7, requires_grad=True))
    return (sum(each.nbytes() for each in kept.values()) + 3 * sum(each.nbytes for each in boxes.parameters())) / 1e9


def test_the_default_step_fits_12_gb():
    defaults = train_aplgos.parse_args(["--train=.", "--output=."])
    assert 2 * training_gb(defaults.micro_batch) < 12 < training_gb(defaults.batch_size)  # twice: for passing tensors


def test_a_run_branches_from_a_finished_one(detector_run, flags, tmp_path):
    branch = [*flags, "--start", detector_run, "--method=plain", "--steps=1", "--lr=1e-12", "--output", tmp_path]
    with pytest.raises(InputError, match="--start .* another --fpn-width"):
        call(train_aplgos, *branch, "--fpn-width=4")
    call(train_aplgos, *branch)
    before = read_run(detector_run)["state"]
    torch.testing.assert_close(after := read_run(tmp_path)["state"], {name: before[name] for name in after})


def test_the_apt_scripts_import_none_of_it():
    program = "import sys, experiments, predict, tools.own_photos; sys.exit('apt_ood.objects' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == 0
