"""A prompt made ready to score any number of photos."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from apt_ood import runs
from apt_ood.clip.backbone import Backbone
from apt_ood.data.class_names import display_names
from apt_ood.data.features import FeatureSource, open_features
from apt_ood.errors import InputError
from apt_ood.scoring import scores
from apt_ood.scoring.negative_words import NegativeWordScore
from apt_ood.scoring.prompt import Prompt
from apt_ood.scoring.scores import SCORES

Columns = dict[str, np.ndarray]  # "prediction" or a score's name -> a value for each photo


@dataclass
class Scorer:
    name: str
    labels: list[str]  # the class folders
    class_names: list[str]
    prompt: Prompt
    flags: dict[str, Any] = field(default_factory=dict)  # with digests in place of the paths
    negative_words: NegativeWordScore | None = None

    def __post_init__(self) -> None:
        self.display_names = display_names(self.labels, self.class_names)
        own = {"idlike": len(self.prompt.ood_rows), "negwords": self.negative_words}
        self.score_names = [*SCORES, *filter(own.get, own)]

    def __call__(self, features: Tensor, temperature: float = 1.0) -> dict[str, Tensor]:
        """[photos, 1 + regions, width] -> "prediction" and every score, each [photos]."""
        all_cosines = self.prompt.cosines(features)
        cosines, region_cosines = all_cosines[:, 0], all_cosines[:, 1:]
        results = {"prediction": cosines.argmax(dim=1)}
        results |= {name: score(cosines, region_cosines, temperature) for name, score in SCORES.items()}
        if "idlike" in self.score_names:
            results["idlike"] = scores.idlike(cosines, self.prompt.ood_cosines(features[:, 0]), self.prompt.scale)
        if self.negative_words:
            glmcm = results["glmcm"] if temperature == 1 else scores.glmcm(cosines, region_cosines, 1)
            results["negwords"] = self.negative_words(features[:, 0], cosines, glmcm)
        return results


def from_template(backbone: Backbone, labels: list[str], names: list[str], template: str) -> Scorer:
    rows = backbone.text.encode_names(names, template)
    return Scorer("zero-shot", labels, names, Prompt(rows, len(names), 1, backbone.logit_scale))


def open_for(run: runs.Run, backbone: str | None = None, activation: str | None = None, **model: Any) -> FeatureSource:
    """On the run's own backbone, unless the user says where it lies now."""
    model |= {"backbone": backbone or run.backbone, "activation": activation or run.activation}
    return open_features(digest=run.backbone_digest, **model)


def from_run(backbone: Backbone, run: runs.Run, name: str) -> Scorer:
    if run.backbone_digest != backbone.digest:
        raise InputError(
            f"{name} was trained on another backbone, {run.backbone}, whose weights are not those of {backbone.name}. "
            "Give its weights to --backbone, and score runs of different backbones apart."
        )
    prompt = Prompt(run.text_features.to(backbone.device), len(run.labels), run.rows_per_class, backbone.logit_scale)
    inputs: dict[str, object] = {"classnames": run.class_names, "exclude_words": run.negative_words["words"]}
    if not run.flags.get("shots"):  # otherwise the seed draws them
        inputs["train"] = run.train_digests
    flags = run.flags | run.origin | {key: runs.digest(value)[: runs.SHORT] for key, value in inputs.items()}
    return Scorer(name, run.labels, run.class_names, prompt, flags, NegativeWordScore(backbone, run.negative_words))


def score_batches(batches: Iterable[Tensor], most: int, scorers: list[Scorer], temperature: float = 1) -> list[Columns]:
    """Each scorer's results for at most so many photos, in arrays made once: many small ones fragment the heap."""
    results: list[dict[str, Tensor]] = [{} for _ in scorers]
    end = 0
    for features in filter(len, batches):
        start, end = end, end + len(features)
        for scorer, columns in zip(scorers, results, strict=True):
            for name, values in scorer(features, temperature).items():
                if name not in columns:
                    columns[name] = values.new_empty(most, *values.shape[1:])
                columns[name][start:end] = values
    arrays = [{name: values[:end].cpu().numpy() for name, values in columns.items()} for columns in results]
    if not all(np.isfinite(values).all() for columns in arrays for values in columns.values()):
        raise InputError("some scores are not finite. Use --precision float32, or check the weights.")
    return arrays
