"""The two baselines, from photos to scores, against plain loops on stock CLIP."""

import math

import clip
import pytest
import torch
import torch.nn.functional as F
from clip.clip import _transform
from helpers import call, read_csv, read_log
from PIL import Image

import eval_glmcm
import train_apt
from apt_ood import Predictor, runs
from apt_ood.data import photos
from prompt_learner import WithNegatives

NAMES, LABELS = ["cat", "dog", "sea lion"], torch.arange(12) // 4


def text_features(stock, context, ending):
    """[classes, width], from a context that is shared or has a first dimension of classes."""
    length = context.shape[-2]
    tokens = clip.tokenize([f"{'X ' * length}{name}{ending}" for name in NAMES])

    def insert(module, inputs, rows):
        return torch.cat([rows[:, :1], context.expand(3, -1, -1), rows[:, 1 + length :]], dim=1)

    with stock.token_embedding.register_forward_hook(insert):
        return F.normalize(stock.encode_text(tokens), dim=-1)


def image_features(stock, paths, view=photos.CENTRE):
    """The global features, and the patches before the projection."""
    views = [photos.make_view(photos.read(path), bytes.fromhex(photos.file_digest(path)), view, 32) for path in paths]
    last, seen = stock.visual.transformer.resblocks[-1], []
    with last.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][1:].transpose(0, 1))):
        whole = stock.encode_image(torch.stack([_transform(32)(Image.fromarray(pixels)) for pixels in views]))
    values = F.linear(last.ln_1(seen[0]), last.attn.in_proj_weight, last.attn.in_proj_bias).chunk(3, dim=-1)[2]
    x = seen[0] + last.attn.out_proj(values)
    return F.normalize(whole, dim=-1), stock.visual.ln_post(x + last.mlp(last.ln_2(x)))


def training_photos(data):
    return sorted(map(str, (data / "train").rglob("*.png")))


def gallop_cosines(stock, contexts, local_map, whole, patches):
    """Of each global prompt [photos, classes], and of each local one [photos, regions, classes]."""
    regions = F.normalize(F.linear(patches, local_map) @ stock.visual.proj, dim=-1)
    text = [text_features(stock, context, "") for context in contexts]
    return [whole @ each.T for each in text[:4]], [regions @ each.T for each in text[4:]]


def best_regions(local):
    return [
        each.sort(dim=1, descending=True).values[:, :k].mean(dim=1)
        for each, k in zip(local, (5, 10, 15, 20), strict=True)
    ]


def assert_moved_alike(ours, expected, start, share=2e-3):
    assert (ours - expected).norm() < share * (start - expected).norm()


def test_the_defaults_are_the_published_ones():
    gallop, lsn = train_apt.settings(method="gallop"), train_apt.settings(method="lsn")
    assert (gallop.epochs, gallop.batch_size, gallop.lr, gallop.weight_decay) == (50, 128, 0.002, 0.01)
    assert (lsn.batch_size, lsn.n_ctx, sum(map(len, train_apt.turns_of(lsn)))) == (8, 16, 350)


def test_gallop_trains_on_less_than_a_batch_and_scores_as_a_plain_loop(stock, data, test_sets, model, tmp_path):
    flags = ["--method=gallop", "--epochs=2", "--class-chunk=7", "--cache", tmp_path / "cache", "--prompt-only"]
    call(train_apt, "--train", data / "train", *flags, *model, "--output", tmp_path / "run")
    words = stock.token_embedding(clip.tokenize("A photo of a")[0, 1:5])
    starts = [words.repeat(8, 1, 1), torch.eye(128)]
    contexts, local_map = parameters = [each.clone().requires_grad_() for each in starts]
    optimizer = torch.optim.SGD(parameters, 0.002, momentum=0.9, weight_decay=0.01)
    cosine, losses = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2), []
    for step in range(2):
        order = train_apt.Schedule(range(12), [], 128, 0, 1, None, 1).id_indices(step)
        features = image_features(stock, [training_photos(data)[at] for at in order], step)
        whole, local = gallop_cosines(stock, contexts, local_map, *features)
        drawn = torch.randint(4, (12,), generator=torch.Generator().manual_seed(hash((1, step))))
        loss = F.cross_entropy(100 * torch.stack([whole[prompt][at] for at, prompt in enumerate(drawn)]), LABELS[order])
        loss += sum(F.cross_entropy(100 * each, LABELS[order]) for each in best_regions(local)) / 4
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        cosine.step()
        losses.append(loss.item())
    assert [row["loss"] for row in read_log(tmp_path / "run")] == pytest.approx(losses, rel=1e-3)
    state = runs.read_run(tmp_path / "run").prompt_state
    for name, expected, start in zip(["ctx", "local_map"], parameters, starts, strict=True):
        assert_moved_alike(state[name], expected, start)

    call(eval_glmcm, tmp_path / "run", *test_sets, "--output", tmp_path / "out")
    rows = read_csv(tmp_path / "out/scores.csv")
    paths = [row["path"] for row in rows]
    whole, local = gallop_cosines(stock, state["ctx"], state["local_map"], *image_features(stock, paths))
    scores = (sum(whole) / 4).softmax(-1).amax(1) + (sum(local) / 4).softmax(-1).amax((1, 2))
    assert [float(row["glmcm"]) for row in rows] == pytest.approx(scores.tolist(), abs=1e-4)
    results = Predictor(tmp_path / "run").predict(paths)
    probabilities = (100 * (sum(whole) + sum(best_regions(local))) / 8).softmax(-1)
    torch.testing.assert_close(
        torch.tensor([list(each.probabilities.values()) for each in results]), probabilities, atol=2e-3, rtol=0
    )
    assert [row["prediction"] for row in rows] == [each.prediction for each in results]


def test_lsn_takes_turns_and_scores_as_a_plain_loop(stock, tiny, data, test_sets, model, tmp_path):
    call(train_apt, "--train", data / "train", "--method=lsn", "--epochs=4", *model, "--output", tmp_path / "run")
    starts = WithNegatives(tiny.text, NAMES, seed=1).state_dict()
    positive, *negatives = contexts = [each.clone().requires_grad_() for each in starts.values()]
    optimizers = [torch.optim.SGD([positive], 0.001, momentum=0.9, weight_decay=5e-4)]
    optimizers += [torch.optim.Adam([each], 0.002) for each in negatives]
    whole, schedule = (
        image_features(stock, training_photos(data))[0],
        train_apt.Schedule(range(12), [], 8, 0, 0, None, 1, True),
    )
    batches = map(schedule.id_indices, range(99))
    for epoch in range(4):
        for turn in range(epoch >= 2, 4):
            rate, period = (0.002, 4) if turn else (0.001, 2)
            optimizers[turn].param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * epoch / period)) / 2
            with torch.no_grad():
                others = [text_features(stock, each, ".") for each in negatives if each is not contexts[turn]]
            for size in (8, 4):
                batch, text = next(batches), text_features(stock, contexts[turn], ".")
                assert len(batch) == size
                cosines = whole[batch] @ text.T
                loss = F.cross_entropy((20 * (1 - cosines) if turn else 100 * cosines).softmax(1), LABELS[batch])
                if turn:
                    loss += sum(F.cosine_similarity(text, other) for other in others).mean() / 2
                optimizers[turn].zero_grad()
                loss.backward()
                optimizers[turn].step()
    state = runs.read_run(tmp_path / "run").prompt_state
    for name, expected in zip(starts, contexts, strict=True):
        # Adam magnifies the float16 rounding of the features wherever a gradient is near 0.
        assert_moved_alike(state[name], expected, starts[name], 2e-3 if name == "ctx" else 2e-2)

    call(eval_glmcm, tmp_path / "run", *test_sets, "--output", tmp_path / "out")
    rows = read_csv(tmp_path / "out/scores.csv")
    whole = image_features(stock, [row["path"] for row in rows])[0]
    yes, *noes = (whole @ text_features(stock, each, ".").T for each in state.values())
    scores = yes.softmax(1).amax(1) + sum(((1 - no) / 5).softmax(1).amax(1) for no in noes) / 3
    assert [float(row["lsn"]) for row in rows] == pytest.approx(scores.tolist(), abs=1e-4)
    assert [float(row["maxlogit"]) for row in rows] == pytest.approx((100 * yes).amax(1).tolist(), abs=0.01)
    assert [float(row["energy"]) for row in rows] == pytest.approx(
        (100 * yes).double().exp().sum(1).log().tolist(), abs=0.01
    )


def test_apt_moves_lsns_positive_prompt_alone_and_all_of_gallop(data, model, tmp_path):
    for method, changed in [("lsn", {"ctx"}), ("gallop", {"ctx", "local_map"})]:
        states = []
        for aux in ([], ["--aux", data / "aux"]):
            folder = tmp_path / f"{method}{len(aux)}"
            flags = ["--method", method, "--epochs=2", "--prompt-only", *aux]
            call(train_apt, "--train", data / "train", *flags, *model, "--output", folder)
            states.append(runs.read_run(folder).prompt_state)
        assert {name for name, values in states[0].items() if not torch.equal(values, states[1][name])} == changed
