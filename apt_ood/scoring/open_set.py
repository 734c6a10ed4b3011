"""The default detector: photo similarity and words, weighted by what the training photos show. See docs/open-set.md."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from apt_ood.clip.products import FrozenLinear
from apt_ood.data.features import Descriptors, FeatureSource
from apt_ood.scoring.gaussians import Gaussians, class_means, fit_gaussians
from apt_ood.scoring.scores import LOGIT_SCALE

PHOTO_SPREAD, WORD_SPREAD = 0.15, 1.5  # usual deviations within a class: the units in which weights are pulled
MOST_LEFT_OUT, CHUNK, CLASS_FOLDS = 2000, 256, 6


@dataclass(frozen=True)
class Constants:
    """`run_all.sh domains --study constants` chooses each again, leaving one domain out."""

    ridge: float = 0.3  # this and the next: see fit_gaussians()
    inflation: float = 0.6
    background: float = 0.8  # how far a class's distance is taken relative to the distance from all training photos
    photo_weight: float = 5.0  # of the log distances together, against 1 for a logit, before fitting
    meaningful: float = 2.0  # names are fully trusted once they favour their own photos by this many logits
    offset_shots: float = 4.0  # with this many photos, a quarter of a name's lead over the others is taken away
    pull: float = 0.1  # of the fitted weights towards the starting ones


def select(descriptors: Descriptors, rows: Any) -> Descriptors:
    return {name: values[rows] for name, values in descriptors.items()}


def joined(descriptors: Descriptors, encoders: Sequence[str]) -> Tensor:
    """These encoders' embeddings side by side, as one unit vector."""
    return torch.cat([descriptors[encoder] for encoder in encoders], dim=1).float() / len(encoders) ** 0.5


def clip_only(descriptors: Descriptors) -> Descriptors:
    return {name: values for name, values in descriptors.items() if name.startswith("clip")}


@dataclass
class Words:
    """How much better a class's name fits a photo than the general words do, in logits."""

    names: Descriptors  # each encoder's text features [classes, width]
    general: Tensor  # CLIP's [words, width]
    general_bias: Tensor
    offsets: Tensor  # [classes]

    def __call__(self, x: Descriptors) -> Tensor:
        rivals = (LOGIT_SCALE * x["clip"] @ self.general.T + self.general_bias).logsumexp(dim=1, keepdim=True)
        logits = sum(LOGIT_SCALE * x[encoder] @ names.T for encoder, names in self.names.items())
        return (logits - rivals) / len(self.names) - self.offsets


def fit_words(
    x: Descriptors, labels: Tensor, rows: Tensor, names: Descriptors, general: Tensor, offset_shots: float
) -> tuple[Words, Tensor, float]:
    """Also its results for `rows`, each left out of the fit, and the logits by which names favour their own photos."""
    counts, word_logits = labels.bincount(), FrozenLinear(LOGIT_SCALE * general, None, torch.float32)

    def odds(part: Tensor) -> tuple[Tensor, Tensor]:
        """Each word's logit, and its odds against the photo's own name as a share of the class's."""
        logits = word_logits(x["clip"][part])
        own = LOGIT_SCALE * (x["clip"][part] * names["clip"][labels[part]]).sum(dim=1, keepdim=True)
        return logits, (logits - own).double().exp_().div_(counts[labels[part], None])

    # A word that rivals the true name on training photos describes known things, and is turned down.
    parts = torch.arange(len(labels), device=labels.device).split(CHUNK)
    total = reduce(torch.add, (odds(part)[1].sum(dim=0) for part in parts))
    rivals = torch.cat([(logits - (total - own).log1p_().float()).logsumexp(dim=1) for logits, own in map(odds, parts)])

    photos = LOGIT_SCALE / len(names) * torch.cat([x[encoder] for encoder in names], dim=1)
    text, rivals = torch.cat(list(names.values()), dim=1), rivals / len(names)
    own = (photos * text[labels]).sum(dim=1) - rivals
    level = own.mean()
    leads = class_means(own[:, None] - level, labels)[:, 0] * counts
    offsets = level + leads / (counts + offset_shots) / 2
    own_offsets = level + (leads[labels] - (own - level)) / (counts[labels] - 1 + offset_shots) / 2
    left_out = photos[rows] @ text.T - rivals[rows, None] - offsets
    left_out.scatter_(1, labels[rows, None], (own - own_offsets)[rows, None])

    table = class_means(photos, labels) @ text.T  # codes, or one name for all, favour no class's photos
    lift = (table.diagonal().mean() - table.mean()) * len(table) / (len(table) - 1)
    return Words(names, general, -total.log1p().float(), offsets), left_out, float(lift)


def fit_weights(evidence: Tensor, labels: Tensor, start: Tensor, pull: float) -> Tensor:
    """A training photo is a known one and, without its own class, an unknown one."""
    own = F.one_hot(labels, evidence.shape[1]).bool()  # evidence is [photos, classes, terms]
    spreads = start.new_tensor([PHOTO_SPREAD] * (len(start) - 1) + [WORD_SPREAD])
    log_factors = torch.zeros_like(start, requires_grad=True)
    optimizer = torch.optim.LBFGS([log_factors], max_iter=30, tolerance_change=1e-6, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        weights = start * log_factors.clamp(max=10).exp()  # a long trial step must not overflow
        logits = evidence @ weights
        pairs = F.softplus(logits.masked_fill(own, -torch.inf).amax(dim=1) - logits[own][:, None])
        value = pairs.mean() + pull / 2 * ((weights - start) * spreads).square().sum()
        value.backward()
        return value

    optimizer.step(loss)
    return start * log_factors.detach().clamp(max=10).exp()


@dataclass
class OpenSet:
    near: dict[str, Gaussians]  # for each descriptor: the classes, then the examples of unknowns
    background: dict[str, Gaussians]  # for each descriptor: all training photos as one class
    background_share: float
    words: Words
    weights: Tensor  # each descriptor's, then the words'

    def __call__(self, x: Descriptors) -> tuple[Tensor, Tensor]:
        """Scores [photos], higher for known, and class logits [photos, classes]."""
        likeness = [self.background_share * self.background[key](x[key]) - self.near[key](x[key]) for key in self.near]
        return self.decide(torch.stack(likeness, dim=-1), self.words(x))

    def decide(self, likeness: Tensor, by_words: Tensor) -> tuple[Tensor, Tensor]:
        by_photos, classes = likeness @ self.weights[:-1], by_words.shape[1]
        logits = by_photos[:, :classes] + self.weights[-1] * by_words
        scores, best = logits.max(dim=1, keepdim=True)
        if by_photos.shape[1] > classes:  # an example of an unknown that is nearer than the class counts against it
            scores = scores - (by_photos[:, classes:].amax(dim=1, keepdim=True) - by_photos.gather(1, best)).relu()
        return scores[:, 0], logits

    def state(self) -> dict[str, Any]:
        """Tensors and plain values. The general words' features follow from the backbone, so they are left out."""
        return asdict(replace(self, words=replace(self.words, general=torch.empty(0))))

    @classmethod
    def from_state(cls, state: dict[str, Any], general: Tensor) -> "OpenSet":
        def moved(node: Any) -> Any:
            if isinstance(node, dict):
                return {key: moved(child) for key, child in node.items()}
            return node.to(general.device) if isinstance(node, Tensor) else node

        state = moved(state)
        near, background = (
            {key: Gaussians(**each) for key, each in state[part].items()} for part in ("near", "background")
        )
        return cls(
            near,
            background,
            state["background_share"],
            Words(**state["words"] | {"general": general}),
            state["weights"],
        )


@dataclass
class LeftOut:
    """What the detector makes of training photos, each as if it were new. None of them is alone in its class."""

    rows: Tensor
    scores: Tensor
    predictions: Tensor


def fit(
    x: Descriptors,
    labels: Tensor,  # [photos]: at least two classes, and none is empty
    names: Descriptors,  # "clip", and "siglip" if x has it: [classes, width]
    general: Tensor,
    unknowns: Descriptors | None = None,
    constants: Constants = Constants(),
) -> tuple[OpenSet, LeftOut]:
    # Copies of a photo count once: they would vouch for each other when one is left out.
    copies = torch.cat([labels[:, None], x["clip"]], dim=1).unique(dim=0, return_inverse=True)[1]
    kept = labels.new_tensor(sorted({copy: row for row, copy in enumerate(copies.tolist())}.values()))
    x, labels = select(x, kept), labels[kept]
    counts = labels.bincount()
    rows = (counts[labels] > 1).nonzero()[:, 0]
    rows = rows[:: len(rows) // MOST_LEFT_OUT + 1]

    shots, shape = len(labels) / len(counts), (constants.ridge, constants.inflation)
    near, background, terms, share = {}, {}, [], constants.background * (shots - 1) / shots
    for key in [key for key in x if key != "clip"]:  # that one is a projection of "clip last"
        extra = unknowns[key] if unknowns else x[key][:0]
        near[key], to_classes = fit_gaussians(x[key], labels, rows, extra, *shape)
        background[key], to_all = fit_gaussians(x[key], torch.zeros_like(labels), rows, extra[:0], *shape)
        terms.append(share * to_all - to_classes)
    likeness = torch.stack(terms, dim=-1)
    words, by_words, lift = fit_words(x, labels, rows, names, general, constants.offset_shots)

    trust = min(1, max(0, lift / constants.meaningful))
    weights = likeness.new_tensor([constants.photo_weight * shots / (shots + 1) / len(terms)] * len(terms) + [trust])
    if len(rows):
        evidence = torch.cat([likeness[:, : len(counts)], by_words[..., None]], dim=-1)
        weights = fit_weights(evidence, labels[rows], weights, constants.pull)
    detector = OpenSet(near, background, share, words, weights)
    scores, logits = detector.decide(likeness, by_words)
    return detector, LeftOut(kept[rows], scores, logits.argmax(dim=1))


def look_alike_ranks(
    x: Descriptors, labels: Tensor, names: Descriptors, general: Tensor, unknowns: Descriptors | None
) -> np.ndarray:
    """Treat each class in turn as unknown: for each of its photos, the share of known photos that score lower.

    A threshold that accepts the share a of known photos rejects those of rank 1 - a or less.
    """
    classes, ranks = torch.arange(len(names["clip"]), device=labels.device), [np.empty(0)]
    for fold in range(min(len(classes), CLASS_FOLDS) if len(classes) > 2 else 0):  # two must stay
        stays = classes % CLASS_FOLDS != fold
        rows, held = stays[labels], (~stays[labels]).nonzero()[:, 0]
        renumbered = stays.cumsum(dim=0)[labels[rows]] - 1
        detector, known = fit(select(x, rows), renumbered, select(names, stays), general, unknowns)
        if len(known.scores):
            scores, _ = detector(select(x, held[:: len(held) // CHUNK + 1]))
            ranks.append((known.scores < scores[:, None]).float().mean(dim=1).cpu().numpy())
    return np.concatenate(ranks)


def encode_names(source: FeatureSource, class_names: Sequence[str]) -> Descriptors:
    names = {"clip": source.backbone.text.encode_names(class_names)}
    return names | ({"siglip": source.second.encode_names(class_names)} if source.second else {})
