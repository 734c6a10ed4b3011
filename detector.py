"""A prompt made ready to score: its text features are computed once, and then any number of photos."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import runs
import scores
from backbone import Backbone
from class_names import display_names
from cli import InputError
from layers import FrozenLinear
from negative_words import NegativeWordScore
from prompt_learner import PromptLearner
from text_encoder import START, TEMPLATE


@dataclass
class Detector:
    name: str
    labels: list[str]  # the class folders
    class_names: list[str]
    text: Tensor  # unit [classes + OOD prompts, width]
    logit_scale: float
    flags: dict[str, Any] = field(default_factory=dict)
    negative_words: NegativeWordScore | None = None

    def __post_init__(self) -> None:
        self.display_names = display_names(self.labels, self.class_names)
        self.class_cosines = FrozenLinear(self.text[: len(self.labels)], None, torch.float32)
        self.score_names = [name for name in self(self.text[None, :2]) if name != "prediction"]

    def __call__(self, features: Tensor, temperature: float = 1.0) -> dict[str, Tensor]:
        """[photos, 1 + regions, width] -> "prediction" and every score, each [photos]."""
        all_cosines = self.class_cosines(features)
        cosines, region_cosines = all_cosines[:, 0], all_cosines[:, 1:]
        results = {"prediction": cosines.argmax(dim=1)}
        results["mcm"] = scores.mcm(cosines, temperature)
        results["glmcm"] = scores.glmcm(cosines, region_cosines, temperature)
        if len(ood_text := self.text[len(self.labels) :]):
            results["idlike"] = scores.idlike(cosines, features[:, 0] @ ood_text.T, self.logit_scale)
        if self.negative_words:
            glmcm = results["glmcm"] if temperature == 1 else scores.glmcm(cosines, region_cosines, 1)
            results["negwords"] = self.negative_words(features[:, 0], cosines, glmcm)
        return results


class Collector:
    """A detector's results for a whole set, in arrays made once: many small ones would fragment the heap."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.filled = capacity, 0
        self.columns: dict[str, Tensor] = {}

    def add(self, results: dict[str, Tensor]) -> None:
        self.columns = self.columns or {name: values.new_empty(self.capacity) for name, values in results.items()}
        start, self.filled = self.filled, self.filled + len(results["prediction"])
        for name, values in results.items():
            self.columns[name][start : self.filled] = values

    def arrays(self) -> dict[str, np.ndarray]:
        arrays = {name: values[: self.filled].cpu().numpy() for name, values in self.columns.items()}
        if not all(np.isfinite(values).all() for values in arrays.values()):
            raise InputError("some scores are not finite. Use --precision float32, or check the weights.")
        return arrays


def zero_shot(backbone: Backbone, labels: list[str], names: list[str], template: str = TEMPLATE) -> Detector:
    return Detector("zero-shot", labels, names, backbone.text.encode_names(names, template), backbone.logit_scale)


def from_run(backbone: Backbone, run: runs.Run, name: str) -> Detector:
    if run.backbone_digest != backbone.digest:
        raise InputError(
            f"{name} was trained on another backbone, {run.backbone}, whose weights are not those of {backbone.name}. "
            "Give its weights to --backbone, and score runs of different backbones apart."
        )
    text, words = run.text_features.to(backbone.device), NegativeWordScore(backbone, run.negative_words)
    return Detector(name, run.labels, run.class_names, text, backbone.logit_scale, run.flags, words)


@torch.no_grad()
def from_dassl(backbone: Backbone, path: Path, labels: list[str], names: list[str], class_position: str) -> Detector:
    """These checkpoints record neither the classes, nor the class token's position, nor the backbone's name."""
    context, start = runs.read_dassl_checkpoint(path)
    own_start = backbone.text.token_embeddings[START].cpu()
    if context.shape[-1] != len(own_start) or (start is not None and not torch.allclose(start, own_start, 1e-2, 1e-5)):
        raise InputError(f"{path} was trained on another backbone than {backbone.name}. Name it with --backbone.")
    if context.ndim == 3 and len(context) != len(labels):
        raise InputError(f"{path} has a context for each of {len(context)} classes, but --id has {len(labels)}.")
    prompt = PromptLearner(
        backbone.text, names, context.shape[-2], class_specific=context.ndim == 3, class_position=class_position
    )
    prompt.load_state_dict({"ctx": context})
    return Detector(str(path), labels, names, prompt(), backbone.logit_scale)
