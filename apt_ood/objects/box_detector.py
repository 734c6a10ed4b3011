"""torchvision's Faster R-CNN on a timm backbone with an FPN, opened up so that its region features can be used."""

from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FasterRCNN, FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.roi_heads import fastrcnn_loss
from torchvision.models.detection.transform import resize_boxes
from torchvision.ops import FeaturePyramidNetwork, batched_nms, clip_boxes_to_image
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool

from apt_ood.clip.weights import read_tensors
from apt_ood.errors import InputError

MIN_SCORE, NMS_IOU, MAX_BOXES = 0.05, 0.5, 100
IMAGENET = torch.tensor([IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD])


class Pyramid(nn.Module):
    pixels: Tensor  # [2, 3]: the trunk's own mean and deviation

    def __init__(self, name: str, weights: str, width: int) -> None:
        super().__init__()
        self.body = timm_trunk(name, weights)
        self.fpn = FeaturePyramidNetwork(self.body.feature_info.channels(), width, LastLevelMaxPool())  # type: ignore[union-attr, operator]
        self.out_channels = width
        config: Any = self.body.pretrained_cfg
        self.register_buffer("pixels", torch.tensor([config["mean"], config["std"]]))

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        state.setdefault(f"{prefix}pixels", IMAGENET.clone())  # as every trunk had in 0.1
        super()._load_from_state_dict(state, prefix, *rest)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """torchvision has normalised `images` with ImageNet's statistics, and padded them."""
        (mean, std), (own_mean, own_std) = IMAGENET.to(images.device)[..., None, None], self.pixels[..., None, None]
        images = torch.addcmul((mean - own_mean) / own_std, images, std / own_std)
        maps = self.body(images.contiguous(memory_format=torch.channels_last))
        return self.fpn(OrderedDict((str(level), each) for level, each in enumerate(maps)))


def timm_trunk(name: str, weights: str) -> nn.Module:
    """`weights` is "hub", "none" or a file. As in Detectron2, the batch norms and the first stage are frozen."""
    if not timm.is_model(name):
        raise InputError(f"--trunk {name} is not a timm model. Try resnet50.a1_in1k or regnetx_040.pycls_in1k.")
    try:
        trunk = timm.create_model(name, pretrained=weights == "hub", features_only=True, out_indices=(1, 2, 3, 4))
        if weights not in ("hub", "none"):
            state = {key: value for key, value in trunk.state_dict().items() if "num_batches" in key}
            state |= read_tensors(Path(weights))
            trunk.load_state_dict({key: state[key] for key in trunk.state_dict()})
    except InputError:
        raise
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        raise InputError(f"no weights for {name} from {weights} ({error!r:.100}). See --trunk-weights.") from None
    # Trunks name their parts in many ways, so the first stage is whatever the first map depends on.
    parameters = list(trunk.parameters())
    with torch.enable_grad():
        first_map = trunk.eval()(torch.zeros(1, 3, 64, 64))[0]
        gradients = torch.autograd.grad(first_map.sum(), parameters, allow_unused=True)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.requires_grad_(gradient is None)
    for module in trunk.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.requires_grad_(False)
    return trunk


@dataclass
class Regions:
    """The foreground proposals of a training batch."""

    features: Tensor  # [regions, head width]
    labels: Tensor  # from 0
    boxes: Tensor  # corners, as shares of the photo's size


@dataclass
class Shape:
    """The detector's flags of train_aplgos.py."""

    trunk: str
    size: int
    fpn_width: int
    head_width: int
    proposals: int
    rois: int


def mixes_precision(device: torch.device) -> bool:
    """Whether the trunk and the pyramid train in bfloat16, which needs no loss scaling."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


class BoxDetector(FasterRCNN):
    def __init__(self, shape: Shape, n_classes: int, trunk_weights: str) -> None:
        shortest = round(0.6 * shape.size)  # VOS trains on short sides of 480 to 800, and tests on 800
        super().__init__(
            Pyramid(shape.trunk, trunk_weights, shape.fpn_width),
            min_size=(*range(shortest, shape.size, 32), shape.size),
            max_size=round(shape.size * 1333 / 800),
            rpn_anchor_generator=AnchorGenerator([(32 * 2**level,) for level in range(5)], [(0.5, 1.0, 2.0)] * 5),
            rpn_pre_nms_top_n_train=2 * shape.proposals,
            rpn_post_nms_top_n_train=shape.proposals,
            rpn_pre_nms_top_n_test=shape.proposals,
            rpn_post_nms_top_n_test=shape.proposals,
            box_batch_size_per_image=shape.rois,
            box_head=TwoMLPHead(shape.fpn_width * 7 * 7, shape.head_width),
            box_predictor=FastRCNNPredictor(shape.head_width, 1 + n_classes),
        )
        self.n_classes, self.head_width = n_classes, shape.head_width

    def train(self, mode: bool = True) -> "BoxDetector":
        super().train(mode)
        self.backbone.body.eval()  # keeps its batch norms' statistics
        return self

    def class_logits(self, features: Tensor) -> Tensor:
        """Without the background's."""
        return self.roi_heads.box_predictor.cls_score(features)[:, 1:]

    def losses(self, photos: list[Tensor], targets: list[dict[str, Tensor]]) -> tuple[dict[str, Tensor], Regions]:
        """L_cls and L_reg, each with the proposal network's part. Targets count their labels from 1."""
        images, targets = self.transform(photos, targets)
        with torch.autocast(images.tensors.device.type, torch.bfloat16, mixes_precision(images.tensors.device)):
            maps = self.backbone(images.tensors)
        maps, heads = {level: each.float() for level, each in maps.items()}, self.roi_heads  # box corners need 32 bits
        proposals, rpn = self.rpn(images, maps, targets)
        proposals, _, labels, offsets = heads.select_training_samples(proposals, targets)
        features = heads.box_head(heads.box_roi_pool(maps, proposals, images.image_sizes))
        classification, regression = fastrcnn_loss(*heads.box_predictor(features), labels, offsets)
        boxes = torch.cat([resize_boxes(*each, [1, 1]) for each in zip(proposals, images.image_sizes, strict=True)])
        foreground = torch.cat(labels) > 0
        terms = {"cls": classification + rpn["loss_objectness"], "reg": regression + rpn["loss_rpn_box_reg"]}
        return terms, Regions(features[foreground], torch.cat(labels)[foreground] - 1, boxes[foreground])

    def detect(self, photo: Tensor) -> dict[str, Tensor]:
        """The boxes left by NMS in the photo's pixels, with labels from 0, probabilities and region features."""
        images, _ = self.transform([photo])
        maps, heads, size = self.backbone(images.tensors), self.roi_heads, images.image_sizes[0]
        proposals, _ = self.rpn(images, maps)
        features = heads.box_head(heads.box_roi_pool(maps, proposals, [size]))
        logits, offsets = heads.box_predictor(features)
        probabilities = logits.softmax(dim=1)[:, 1:]
        rows, labels = (probabilities > MIN_SCORE).nonzero(as_tuple=True)
        offsets = offsets.unflatten(1, (-1, 4))[rows, labels + 1]
        boxes = clip_boxes_to_image(heads.box_coder.decode_single(offsets, proposals[0][rows]), size)
        kept = batched_nms(boxes, probabilities[rows, labels], labels, NMS_IOU)[:MAX_BOXES]
        rows, labels = rows[kept], labels[kept]
        return {
            "box": resize_boxes(boxes[kept], size, list(photo.shape[1:])),
            "label": labels,
            "probability": probabilities[rows, labels],
            "top_probability": probabilities[rows].amax(dim=1),
            "features": features[rows],
        }
