"""APLGOS's prompts: four location tokens, a learned description and the class name, through CLIP's text encoder."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from apt_ood.clip.text_encoder import INITIAL_STD, TextEncoder, class_sentence, learned_tokens, tokenize

# Model-written. Each sentence starts one description; the class name follows it.
SENTENCES = (
    "the region at these coordinates shows a",
    "inside this box there is a",
    "this part of the photo contains a",
    "the object in the marked area is a",
    "what lies in this region is a",
    "a close look at this place reveals a",
    "the box is drawn around a",
    "at this position one can see a",
)


class RegionPrompts(nn.Module):
    def __init__(
        self, encoder: TextEncoder, class_names: list[str], sentences: Sequence[str], region_width: int, explicit: bool
    ) -> None:
        super().__init__()
        self.encoder, self.class_names, self.explicit = encoder, class_names, explicit
        embeddings = encoder.token_embeddings
        token_width = embeddings.shape[1]
        self.descriptions = nn.ParameterList(embeddings[tokenize(sentence)].clone() for sentence in sentences)
        self.digits = embeddings[tokenize("0 1 2 3 4 5 6 7 8 9")]
        self.tokens_of_box = nn.Linear(4, 4 * token_width)  # a pooled feature does not tell where its region lies
        self.tokens_of_region = nn.Linear(region_width, 4 * token_width, bias=False)
        self.coordinate_decoder = nn.Sequential(nn.Linear(encoder.width, 256), nn.ReLU(), nn.Linear(256, 4))
        self.sentences([max(self.descriptions, key=len)] * len(class_names))  # refuses what is too long, now

    def sentences(self, descriptions: Sequence[Tensor]) -> list[list[int]]:
        sentences, first = [], 0
        for name, description in zip(self.class_names, descriptions, strict=True):
            sentences.append(class_sentence(name, learned_tokens(first, 4 + len(description)), "end"))
            first += 4 + len(description)
        return sentences

    def forward(self, regions: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """A prompt [classes, width] for one region of each class, with its box in [0, 1]; and L_loc."""
        if self.explicit:  # Table S3: the coordinates written out, in tenths, as CLIP reads one digit a token
            locations = self.digits[(10 * boxes).long().clamp(0, 9)]
        else:
            regressed = self.tokens_of_box(4 * boxes - 2) + self.tokens_of_region(F.normalize(regions, dim=-1))
            locations = INITIAL_STD * regressed.unflatten(1, (4, -1))
        drawn = torch.randint(len(self.descriptions), (len(regions),)).tolist()
        descriptions = [self.descriptions[index] for index in drawn]
        table = torch.cat([part for own in zip(locations, descriptions, strict=True) for part in own])
        prompts = self.encoder(self.encoder.pack(self.sentences(descriptions)), table)
        decoded = self.coordinate_decoder(prompts * self.encoder.width**0.5).sigmoid()  # inputs of unit variance
        return prompts, F.smooth_l1_loss(decoded, boxes, beta=0.1)
