"""Our own score, on top of any tuned prompt: the classes against 32,000 general words. See docs/negative-words.md.

It is fitted once, in closed form, on the training photos. The prompt is left as it is.
"""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from apt_ood.clip.backbone import Backbone
from apt_ood.clip.products import FrozenLinear
from apt_ood.data.class_names import TEMPLATE
from apt_ood.scoring.vocabulary import word_features

# Chosen on validation tasks that share no photo with the test sets. All but the first two multiply logits.
SAME_MEANING = 0.98  # a word above this cosine to a class's name is that name
NEIGHBOURS = 50
PROTOTYPE = 0.08
CROWDING = 0.13
SYNONYM = 1.2
CONFIDENCE = 1.5
PER_DOUBLING = 0.8


def fit(backbone: Backbone, words: tuple[str, ...], names: Tensor, shots: Sequence[Tensor]) -> dict[str, Any]:
    """`names` are the zero-shot text features [classes, width], `shots` each class's photos [photos, width]."""
    features, scale = word_features(backbone, words, TEMPLATE), backbone.logit_scale
    word_logits = FrozenLinear(scale * features, None, torch.float32)
    nearest_name = torch.full((len(words),), -torch.inf, device=names.device)
    strongest_lead = nearest_name.clone()
    class_bias = []
    for name, photos in zip(names, shots, strict=True):
        logits = word_logits(torch.cat([name[None], photos]))
        to_name, leads = logits[0], logits[1:] - scale * (photos @ name)[:, None]  # [photos, words] over the true class
        nearest_name, strongest_lead = nearest_name.maximum(to_name), strongest_lead.maximum(leads.amax(dim=0))
        class_bias.append(CROWDING * to_name.topk(NEIGHBOURS).values.mean())  # close words take a class's share

    # A word that rivals the true class on a training photo describes known things, and is turned down.
    word_bias = -SYNONYM * F.softplus(strongest_lead)
    prototypes = F.normalize(torch.stack([photos.mean(dim=0) for photos in shots]), dim=-1)
    return {
        "words": "\n".join(words),
        "template": TEMPLATE,
        "word_bias": word_bias.masked_fill(nearest_name > scale * SAME_MEANING, -torch.inf).cpu(),
        "class_vectors": (names + PROTOTYPE * (prototypes - prototypes.mean(dim=0))).cpu(),
        "class_bias": torch.stack(class_bias).cpu(),
        # The more photos a class has, the more the tuned prompt knows that words do not.
        "glmcm_weight": PER_DOUBLING * statistics.fmean(math.log2(len(photos)) for photos in shots),
    }


class NegativeWordScore:
    def __init__(self, backbone: Backbone, fitted: dict[str, Any]) -> None:
        self.scale, self.glmcm_weight = backbone.logit_scale, fitted["glmcm_weight"]
        template = fitted.get("template", "a photo of a {}.")  # what 0.1 used, and did not record
        self.words = word_features(backbone, tuple(fitted["words"].split("\n")), template)
        self.word_bias, self.class_vectors, self.class_bias = (
            fitted[name].to(backbone.device) for name in ("word_bias", "class_vectors", "class_bias")
        )

    def __call__(self, features: Tensor, tuned_cosines: Tensor, glmcm: Tensor) -> Tensor:
        """Global features [photos, width], with the tuned prompt's cosines [photos, classes] and GL-MCM [photos]."""
        known = (self.scale * features @ self.class_vectors.T + self.class_bias).logsumexp(dim=1)
        unknown = (self.scale * features @ self.words.T + self.word_bias).logsumexp(dim=1)
        confidence = (self.scale * tuned_cosines).log_softmax(dim=1).amax(dim=1)
        tuned = self.scale * (tuned_cosines.shape[1] * glmcm - 2)  # about in logits, whatever the number of classes
        return known - unknown + CONFIDENCE * confidence + self.glmcm_weight * tuned
