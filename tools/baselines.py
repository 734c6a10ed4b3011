"""What benchmark.py compares with: each stage as one would write it on stock clip, and two runtimes."""

import math
from argparse import Namespace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor
from torchvision import transforms

import train_apt
from apt_ood.cli import DEFAULT_BACKBONE
from apt_ood.clip.backbone import load_backbone, load_clip
from apt_ood.clip.ranges import sample_pixels
from apt_ood.clip.text_encoder import END, START, tokenize
from apt_ood.clip.weights import PIXEL_MEAN, PIXEL_STD, stock_clip, weights_file
from apt_ood.processes import pick_device
from apt_ood.scoring import open_set
from methods import IdBatch, step_losses
from prompt_learner import PromptLearner
from tools.workloads import BATCH, N_CTX, Workload, class_names, photo_files

RUNTIME_BATCH = 4


class StockModel:
    """CoOp and GL-MCM's local features on stock clip: 77 tokens a class, hooks, and torchvision's transforms."""

    def __init__(self, args: Namespace, classes: int) -> None:
        self.device = pick_device(args.device)
        self.model, _ = load_clip(weights_file(args.backbone or DEFAULT_BACKBONE), self.device)
        for block in self.model.transformer.resblocks:
            block.attn_mask = self.model.build_attention_mask()  # load_clip() leaves it on the meta device
        if self.device.type == "cuda" and args.precision != "float32":
            stock_clip().model.convert_weights(self.model)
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


def runtime(args: Namespace, folder: Path, name: str) -> Workload:
    """Stock CLIP's bare image encoder, with no decoding and no regions, at that runtime's defaults."""
    stock, file = StockModel(args, 1), folder / "encoder.onnx"
    batches = stock.load(photo_files(folder, BATCH), training=False).split(RUNTIME_BATCH)
    if not file.exists():
        torch.onnx.export(stock.model.visual, (batches[0],), file, input_names=["images"], dynamo=True, verbose=False)
    library = import_module(name)
    if name == "openvino":
        encode = library.compile_model(file, "CPU")
    else:
        encode = partial(library.InferenceSession(file, providers=["CPUExecutionProvider"]).run, None)
    return lambda: [encode({"images": batch.numpy()}) for batch in batches], math.nan


def agreement(args: Namespace) -> dict[str, float]:
    """Cosines between what this device and precision give, and what float32 on the CPU does."""
    results: list[dict[str, Any]] = []
    for device, precision in [(args.device, args.precision), ("cpu", "float32")]:
        backbone = load_backbone(args.backbone, device, precision, args.activation)
        pixels = sample_pixels(backbone.image.resolution).flip(1).to(backbone.device)
        outputs, labels = (
            backbone.image.encode(pixels, True, True),
            torch.arange(len(pixels), device=backbone.device) % 4,
        )
        learner, features = PromptLearner(backbone.text, class_names(4)), outputs.pop("features")
        prompt, generator = learner.encode(backbone.logit_scale), torch.Generator(backbone.device)
        batch = IdBatch(prompt, learner.zero_shot, features, labels, generator)
        terms, _ = step_losses(train_apt.settings(method="coop"), batch, features[:0])
        terms["id"].backward()
        x, general = {"clip": features[:, 0], **outputs}, backbone.text.encode_names(class_names(100))
        _, logits = open_set.fit(x, labels, {"clip": learner.zero_shot}, general)[0](x)
        results.append(
            {"photos": features[:, 0], "text": batch.prompt.rows, "gradient": learner.ctx.grad, "detector": logits}
        )
    ours, exact = results
    return {name: F.cosine_similarity(ours[name].cpu().flatten(), exact[name].flatten(), dim=0).item() for name in ours}


def save_random_clip(path: Path) -> None:
    save_file(
        stock_clip().model.CLIP(512, 224, 12, 768, 16, 77, 49408, 512, 8, 12).state_dict(), path
    )  # ViT-B/16's shape
