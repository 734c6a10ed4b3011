"""What benchmark.py times: each stage as it runs here."""

import math
import random
import resource
import statistics
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.datasets import load_sample_images
from timm.data import ImageNetInfo
from torch import Tensor

import methods
import train_apt
from apt_ood.clip.backbone import Backbone, load_backbone
from apt_ood.clip.image_encoder import VisionTransformer
from apt_ood.clip.products import FrozenLinear
from apt_ood.data.class_names import TEMPLATE
from apt_ood.data.features import FeatureSource
from apt_ood.objects.virtual_outliers import draw_tails, fit_gaussians
from apt_ood.processes import pick_device
from apt_ood.runs import Run
from apt_ood.scoring import negative_words, open_set
from apt_ood.scoring.open_set import encode_names
from apt_ood.scoring.scorer import Scorer, from_run
from apt_ood.scoring.vocabulary import general_words, nouns, word_features
from eval_glmcm import score_sets
from methods import IdBatch, step_losses
from prompt_learner import PromptLearner

BATCH, AUX_BATCH, N_CTX = 32, 64, 16
REGION_WIDTH = 1024
MATRIX_SHAPES = [(1576, 3072, 768), (2048, 2048, 2048)]  # rows, inputs, outputs: like the encoder's, and a square

Workload = tuple[Callable[[], object], float]  # what to time, and the floating-point operations needed, if counted


def photo_files(folder: Path, number: int) -> list[str]:
    """JPEGs of ImageNet's usual size."""
    samples = [Image.fromarray(pixels) for pixels in load_sample_images().images]
    paths = [folder / f"{index}.jpg" for index in range(number)]
    for index, path in enumerate(paths):
        left, top = divmod(index // 2 % (140 * 52), 52)
        samples[index % 2].crop((left, top, left + 500, top + 375)).save(path, quality=90)
    return list(map(str, paths))


def class_names(number: int) -> list[str]:
    names = [lemmas.partition(",")[0] for lemmas in ImageNetInfo().label_descriptions()]
    return random.Random(0).sample(names if number <= len(names) else nouns(), number)


def image_flops(backbone: Backbone) -> float:
    """Matrix products of one photo; not counted for a ResNet."""
    network, tokens = backbone.image.network, backbone.image.tokens
    if not isinstance(network, VisionTransformer):
        return math.nan
    width, blocks = network.positions.shape[1], len(network.blocks)
    # The last block has few queries.
    linear = 12 * blocks * width - 2 * width + 3 * network.patch_size**2 + backbone.image.width
    return 2 * tokens * width * (linear + width + 2 * tokens * (blocks - 1))


def text_flops(backbone: Backbone, prompt: PromptLearner) -> float:
    rows, width = sum(len(chunk.embeddings) for chunk in prompt.chunks), backbone.text.positions.shape[1]
    return 2 * width**2 * (rows * (12 * len(backbone.text.blocks) - 9) + 10 * len(prompt.class_names))


def ours(args: Namespace) -> Backbone:
    return load_backbone(args.backbone, args.device, args.precision, args.activation)


def image_encoder(args: Namespace, folder: Path) -> Workload:
    backbone = ours(args)
    side = backbone.image.resolution
    pixels = torch.randint(256, (BATCH, side, side, 3), dtype=torch.uint8, device=backbone.device)
    return lambda: backbone.image(pixels), BATCH * image_flops(backbone)


def step(args: Namespace, folder: Path, classes: int, cached: bool = False, apt: bool = False) -> Workload:
    backbone, paths = ours(args), photo_files(folder, BATCH + apt * AUX_BATCH)
    flags = train_apt.settings(method="sct" if apt else "locoop", top_k=max(1, classes // 5))
    prompt = PromptLearner(backbone.text, class_names(classes), class_chunk=args.class_chunk)
    optimizer, generator = methods.sgd(flags, prompt.parameters()), torch.Generator(backbone.device)
    source = FeatureSource(backbone, folder if cached else None, 1)
    if cached:
        list(source.stream([[(path, 0) for path in paths]]))
    batches = source.stream([(path, 0 if cached else view) for path in paths] for view in count())
    labels = torch.arange(BATCH, device=backbone.device) % classes

    def one_step() -> None:
        id_features, aux_features = next(batches).complete().features.tensor_split([BATCH])
        batch = IdBatch(prompt.encode(backbone.logit_scale), prompt.zero_shot, id_features, labels, generator)
        terms, _ = step_losses(flags, batch, aux_features)
        optimizer.zero_grad()
        torch.stack(list(terms.values())).sum().backward()
        optimizer.step()

    logits = 2 * len(paths) * backbone.image.tokens * backbone.image.width * classes
    return one_step, 2 * (text_flops(backbone, prompt) + logits) + (not cached) * len(paths) * image_flops(backbone)


def scoring(args: Namespace, folder: Path, classes: int, runs: int = 0) -> Workload:
    """Of so many finished runs, with all their scores; or else, as the baseline, of a context still to be encoded."""
    backbone, paths, names = ours(args), photo_files(folder, args.photos), class_names(classes)
    prompt = PromptLearner(backbone.text, names).requires_grad_(False)
    if runs:
        text = prompt()
        words = negative_words.fit(backbone, general_words(), text, list(text[:, None]))
        run = Run(backbone.name, backbone.digest, names, names, {}, text, {}, [], words)

    def score() -> object:
        scorers = [from_run(FeatureSource(backbone), run, "") for _ in range(runs)]
        scorers = scorers or [Scorer("", names, names, prompt.encode(backbone.logit_scale))]
        return score_sets(FeatureSource(backbone), scorers, {"id": paths}, 1)

    logits = 2 * len(paths) * backbone.image.tokens * backbone.image.width * classes
    return score, (runs * logits or logits + text_flops(backbone, prompt)) + len(paths) * image_flops(backbone)


def judging(args: Namespace, folder: Path) -> Workload:
    """What predict.py does with a detector of 10 classes on CLIP alone, from the JPEG files on."""
    source, paths = FeatureSource(ours(args)), photo_files(folder, BATCH)
    names, labels = encode_names(source, class_names(10)), torch.arange(BATCH, device=source.backbone.device) % 10
    detector, _ = open_set.fit(
        source.descriptors(paths), labels, names, word_features(source.backbone, general_words(), TEMPLATE)
    )

    def judge() -> object:
        return [
            detector(batch.descriptors) for batch in source.centre_views(paths, "", with_regions=False, describe=True)
        ]

    return judge, BATCH * image_flops(source.backbone)


def virtual_outliers(args: Namespace, folder: Path, direct: bool) -> Workload:
    """One APLGOS step's at VOC's size: for 20 classes, the lowest density of 10,000 draws in 1,024 dimensions."""
    device = pick_device(args.device)
    means, covariance = fit_gaussians(torch.randn(20, 100, REGION_WIDTH, device=device), 1e-4)

    def draw_all() -> object:
        root = torch.linalg.cholesky(covariance).float()
        outliers = []
        for mean in means:
            whitened = torch.randn(10_000, REGION_WIDTH, device=device)
            outliers.append((mean + whitened @ root.T)[whitened.norm(dim=1).argmax()].clone())
        return outliers

    return partial(draw_tails, means, covariance, 10_000, 1) if direct else draw_all, math.nan


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    seconds = []
    for _ in range(1 + repeats):
        started = time.perf_counter()
        work()
        if torch.cuda.is_initialized():  # pick_device() has chosen the card
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[1:])


def matrix_rate(backbone: Backbone) -> float:
    """FLOP/s of the faster of torch's default library and oneDNN, on the better shape."""

    def five_times(product: Callable[[Tensor], Tensor], x: Tensor) -> None:
        for _ in range(5):
            product(x)

    rates = []
    for rows, inputs, outputs in MATRIX_SHAPES:
        rows *= 8 if backbone.device.type == "cuda" else 1
        x, weight = (
            torch.randn(n, inputs, device=backbone.device, dtype=backbone.precision.dtype) for n in (rows, outputs)
        )
        for product in (FrozenLinear(weight, None, backbone.precision.dtype), partial(F.linear, weight=weight)):
            rates.append(5 * 2 * rows * inputs * outputs / median_seconds(partial(five_times, product, x), 3))
    return max(rates)


def measure(workload: Callable[..., Workload], args: Namespace, folder: Path, **options: Any) -> dict[str, Any]:
    work, flops = workload(args, folder, **options)
    seconds, device = median_seconds(work, args.repeats), pick_device(args.device)
    if device.type == "cuda":
        about, peak = torch.cuda.get_device_name(device), torch.cuda.max_memory_allocated(device)
    else:
        about = f"CPU, {torch.get_num_threads()} threads"
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    rate = matrix_rate(ours(args)) if flops > 0 else None  # straight afterwards, as a shared machine's rate drifts
    about += f", torch {torch.__version__}, {ours(args).precision.name}" if rate else ""
    return {"seconds": seconds, "gb": peak / 1e9, "flops": flops, "rate": rate, "about": about}
