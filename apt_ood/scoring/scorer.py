"""A prompt made ready to score any number of photos."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from apt_ood import runs
from apt_ood.clip.backbone import Backbone
from apt_ood.data.class_names import display_names
from apt_ood.data.features import Batch, FeatureSource, open_features
from apt_ood.errors import InputError
from apt_ood.scoring import scores
from apt_ood.scoring.negative_words import NegativeWordScore
from apt_ood.scoring.open_set import OpenSet
from apt_ood.scoring.prompt import KINDS, Prompt
from apt_ood.scoring.scores import SCORES

Columns = dict[str, np.ndarray]  # a score's name, or that with "_prediction" -> a value for each photo
NOT_FINITE = "some scores are not finite. Use --precision float32, or check the weights."


@dataclass
class Scorer:
    name: str
    labels: list[str]  # the class folders
    class_names: list[str]
    prompt: Prompt
    flags: dict[str, Any] = field(default_factory=dict)  # with digests in place of the paths
    negative_words: NegativeWordScore | None = None
    open_set: dict[str, OpenSet] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.display_names = display_names(self.labels, self.class_names)
        words = ["negwords"] if self.negative_words else []
        self.score_names = [*SCORES, *self.prompt.own_scores(), *words, *self.open_set]

    def __call__(self, batch: Batch, temperature: float = 1.0) -> dict[str, tuple[Tensor, Tensor]]:
        """For each of `score_names`: the scores [photos], and the class logits [photos, classes] that go with them."""
        results = {name: self.open_set[name](batch.descriptors) for name in self.score_names if name in self.open_set}
        if len(results) == len(self.score_names):
            return results
        features = self.prompt.features(batch)
        all_cosines, whole = self.prompt.cosines(features), features[:, 0]
        cosines, region_cosines = all_cosines[:, 0], all_cosines[:, 1:]
        values = {
            name: SCORES[name](cosines, region_cosines, temperature) for name in self.score_names if name in SCORES
        }
        values |= {
            name: own(whole, cosines) for name, own in self.prompt.own_scores().items() if name in self.score_names
        }
        if self.negative_words and "negwords" in self.score_names:
            glmcm = (
                values["glmcm"] if temperature == 1 and "glmcm" in values else scores.glmcm(cosines, region_cosines, 1)
            )
            values["negwords"] = self.negative_words(whole, cosines, glmcm)
        logits = self.prompt.scale * self.prompt.class_cosines(features, cosines)
        return {name: (each, logits) for name, each in values.items()} | results


def from_template(backbone: Backbone, labels: list[str], names: list[str], template: str) -> Scorer:
    rows = backbone.text.encode_names(names, template)
    return Scorer("zero-shot", labels, names, Prompt(rows, len(names), 1, backbone.logit_scale))


def open_for(trained: Sequence[runs.Run], **model: Any) -> FeatureSource:
    """On the runs' own encoders, unless the user says where they lie now."""
    second = next((run.second_encoder for run in trained if run.second_digest), "none")
    own: dict[str, Any] = {
        "backbone": trained[0].backbone,
        "activation": trained[0].activation,
        "second_encoder": second,
    }
    own |= {"stored_precision": trained[0].precision, "patches": any(run.patch_map is not None for run in trained)}
    given = {name: value for name, value in model.items() if value is not None}
    return open_features(digest=trained[0].backbone_digest, **own | given)


def from_run(source: FeatureSource, run: runs.Run, name: str) -> Scorer:
    backbone = source.backbone
    if run.backbone_digest != backbone.digest:
        raise InputError(
            f"{name} was trained on another backbone, {run.backbone}, whose weights are not those of {backbone.name}. "
            "Give its weights to --backbone, and score runs of different backbones apart."
        )
    patch_map = None if run.patch_map is None else run.patch_map.to(backbone.device)
    prompt = KINDS[run.prompt_kind](
        run.text_features.to(backbone.device), len(run.labels), run.rows_per_class, backbone.logit_scale, patch_map
    )
    inputs: dict[str, object] = {"classnames": run.class_names, "exclude_words": run.negative_words.get("words")}
    inputs["second_encoder"] = run.second_digest
    if not run.flags.get("shots"):  # otherwise the seed draws them
        inputs["train"] = run.train_digests
    flags = run.flags | run.origin | {key: runs.digest(value)[: runs.SHORT] for key, value in inputs.items()}
    if not run.negative_words:
        return Scorer(name, run.labels, run.class_names, prompt, flags)
    if run.second_digest and source.second and run.second_digest != source.second.digest:
        raise InputError(f"{name} was fitted on another second encoder, {run.second_encoder}. See --second-encoder.")
    words = NegativeWordScore(backbone, run.negative_words)
    usable = [score for score in run.open_set if score == "openset_clip" or source.second]
    detectors = {score: OpenSet.from_state(run.open_set[score], words.words) for score in usable}
    return Scorer(name, run.labels, run.class_names, prompt, flags, words, detectors)


def score_batches(batches: Iterable[Batch], most: int, scorers: list[Scorer], temperature: float = 1) -> list[Columns]:
    """Each scorer's results for at most so many photos, in arrays made once: many small ones fragment the heap."""
    results: list[dict[str, Tensor]] = [{} for _ in scorers]
    end = 0
    for batch in batches:
        start, end = end, end + len(batch.complete().paths)
        for scorer, columns in zip(scorers, results, strict=True):
            for score, (values, logits) in scorer(batch, temperature).items():
                for name, part in {score: values, f"{score}_prediction": logits.argmax(dim=1)}.items():
                    if name not in columns:
                        columns[name] = part.new_empty(most)
                    columns[name][start:end] = part
    arrays = [{name: values[:end].cpu().numpy() for name, values in columns.items()} for columns in results]
    if not all(np.isfinite(values).all() for columns in arrays for values in columns.values()):
        raise InputError(NOT_FINITE)
    return arrays
