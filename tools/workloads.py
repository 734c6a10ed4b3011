"""What benchmark.py times: each stage as it runs here, and as one would write it on stock clip."""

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
from clip.model import convert_weights
from PIL import Image
from sklearn.datasets import load_sample_images
from timm.data import ImageNetInfo
from torch import Tensor
from torchvision import transforms

import methods
import train_apt
from apt_ood.cli import DEFAULT_BACKBONE
from apt_ood.clip.backbone import Backbone, load_backbone, load_clip
from apt_ood.clip.image_encoder import PIXEL_MEAN, PIXEL_STD, VisionTransformer
from apt_ood.clip.layers import FrozenLinear
from apt_ood.clip.text_encoder import END, START, tokenize
from apt_ood.clip.weights import weights_file
from apt_ood.data.features import FeatureSource
from apt_ood.objects.virtual_outliers import draw_tails, fit_gaussians
from apt_ood.processes import pick_device
from apt_ood.runs import Run
from apt_ood.scoring import negative_words
from apt_ood.scoring.scorer import Scorer, from_run
from apt_ood.scoring.vocabulary import general_words, nouns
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
        batch = IdBatch(prompt.encode(backbone.logit_scale), prompt.zero_shot, id_features, labels)
        terms, _ = step_losses(flags, batch, aux_features, generator)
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


class StockModel:
    """CoOp and GL-MCM's local features on stock clip: 77 tokens a class, hooks, and torchvision's transforms."""

    def __init__(self, args: Namespace, classes: int) -> None:
        self.device = pick_device(args.device)
        self.model, _ = load_clip(weights_file(args.backbone or DEFAULT_BACKBONE), self.device)
        for block in self.model.transformer.resblocks:
            block.attn_mask = self.model.build_attention_mask()  # load_clip() leaves it on the meta device
        if self.device.type == "cuda" and args.precision != "float32":
            convert_weights(self.model)
        sentences = [[START, *tokenize(f"{'X ' * N_CTX}{name}."), END] for name in class_names(classes)]
        self.tokens = torch.tensor([each + [0] * (77 - len(each)) for each in sentences], device=self.device)
        self.context = 0.02 * torch.randn(N_CTX, self.model.positional_embedding.shape[1], device=self.device)
        self.context.requires_grad_()
        self.model.token_embedding.register_forward_hook(self.insert_context)
        visual = self.model.visual
        self.last = visual.attnpool if hasattr(visual, "attnpool") else visual.transformer.resblocks[-1]
        self.last.register_forward_pre_hook(lambda _, inputs: setattr(self, "last_input", inputs[0]))
        self.last_input = torch.empty(0)

    def insert_context(self, module: object, tokens: object, rows: Tensor) -> Tensor:
        return torch.cat([rows[:, :1], self.context.expand(len(rows), -1, -1), rows[:, 1 + N_CTX :]], dim=1)

    def text(self) -> Tensor:
        return F.normalize(self.model.encode_text(self.tokens).float(), dim=-1)

    def load(self, paths: list[str], training: bool) -> Tensor:
        side, bicubic = self.model.visual.input_resolution, transforms.InterpolationMode.BICUBIC
        crop = [transforms.RandomResizedCrop(side, interpolation=bicubic), transforms.RandomHorizontalFlip()]
        crop = crop if training else [transforms.Resize(side, bicubic), transforms.CenterCrop(side)]
        transform = transforms.Compose([*crop, transforms.ToTensor(), transforms.Normalize(PIXEL_MEAN, PIXEL_STD)])
        return torch.stack([transform(Image.open(path)) for path in paths]).to(self.device)

    def features(self, images: Tensor) -> Tensor:
        whole, last, visual = self.model.encode_image(images), self.last, self.model.visual
        if hasattr(visual, "attnpool"):
            regions = last.c_proj(last.v_proj(self.last_input.flatten(2).transpose(1, 2)))
        else:
            x = self.last_input[1:].transpose(0, 1)
            values = F.linear(last.ln_1(x), last.attn.in_proj_weight.chunk(3)[2], last.attn.in_proj_bias.chunk(3)[2])
            x = x + last.attn.out_proj(values)
            regions = visual.ln_post(x + last.mlp(last.ln_2(x))) @ visual.proj
        return F.normalize(torch.cat([whole[:, None], regions], dim=1).float(), dim=-1)


def stock_image_encoder(args: Namespace, folder: Path) -> Workload:
    stock = StockModel(args, 1)
    images = stock.load(photo_files(folder, BATCH), training=False)
    return lambda: stock.features(images), math.nan


def stock_step(args: Namespace, folder: Path, classes: int) -> Workload:
    stock = StockModel(args, classes)
    images = stock.load(photo_files(folder, BATCH), training=True)  # untimed, as if workers had it ready
    optimizer = torch.optim.SGD([stock.context], 0.002, momentum=0.9, weight_decay=5e-4)
    labels = torch.arange(BATCH, device=stock.device) % classes

    def one_step() -> None:
        logits = 100 * stock.features(images) @ stock.text().T
        regions = logits[:, 1:].softmax(dim=-1)
        background = regions[(regions.topk(max(1, classes // 5)).indices != labels[:, None, None]).all(dim=-1)]
        entropy = -(background * (background + 1e-5).log()).sum(dim=-1).mean()
        loss = F.cross_entropy(logits[:, 0], labels) - 0.25 * entropy
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return one_step, math.nan


def stock_scoring(args: Namespace, folder: Path, classes: int) -> Workload:
    stock, paths = StockModel(args, classes), photo_files(folder, args.photos)

    @torch.no_grad()
    def score() -> object:
        text = stock.text()
        batches = (stock.features(stock.load(paths[at : at + BATCH], False)) for at in range(0, len(paths), BATCH))
        best = torch.cat([(features @ text.T).softmax(dim=-1).amax(dim=-1) for features in batches])
        return best[:, 0] + best[:, 1:].amax(dim=1)

    return score, math.nan


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    seconds = []
    for _ in range(1 + repeats):
        started = time.perf_counter()
        work()
        if torch.cuda.is_available():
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
        x, weight = (torch.randn(n, inputs, device=backbone.device, dtype=backbone.dtype) for n in (rows, outputs))
        for product in (FrozenLinear(weight, None, backbone.dtype), partial(F.linear, weight=weight)):
            rates.append(5 * 2 * rows * inputs * outputs / median_seconds(partial(five_times, product, x), 3))
    return max(rates)


def measure(workload: str, args: Namespace, folder: Path, **options: Any) -> dict[str, Any]:
    work, flops = globals()[workload](args, folder, **options)
    seconds, device = median_seconds(work, args.repeats), pick_device(args.device)
    if device.type == "cuda":
        about, peak = torch.cuda.get_device_name(device), torch.cuda.max_memory_allocated(device)
    else:
        about = f"CPU, {torch.get_num_threads()} threads"
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    rate = matrix_rate(ours(args)) if flops > 0 else None  # straight afterwards, as a shared machine's rate drifts
    about += f", torch {torch.__version__}"
    return {"seconds": seconds, "gb": peak / 1e9, "flops": flops, "rate": rate, "about": about}
