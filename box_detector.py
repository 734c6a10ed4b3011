"""torchvision's Faster R-CNN on a timm backbone with an FPN, opened up so that its region features can be used."""

from argparse import Namespace
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import timm
import torch
from torch import Tensor, nn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FasterRCNN, FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.roi_heads import fastrcnn_loss
from torchvision.models.detection.transform import resize_boxes
from torchvision.ops import FeaturePyramidNetwork, batched_nms, clip_boxes_to_image
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool

from cli import InputError
from foreign_tensors import read_tensors

MIN_SCORE, NMS_IOU, MAX_BOXES = 0.05, 0.5, 100


class Pyramid(nn.Module):
    def __init__(self, name: str, weights: str, width: int) -> None:
        super().__init__()
        self.body = timm_trunk(name, weights)
        self.fpn = FeaturePyramidNetwork(self.body.feature_info.channels(), width, LastLevelMaxPool())  # type: ignore[union-attr, operator]
        self.out_channels = width

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        maps = self.body(images.contiguous(memory_format=torch.channels_last))
        return self.fpn(OrderedDict((str(level), each) for level, each in enumerate(maps)))


def timm_trunk(name: str, weights: str) -> nn.Module:
    """`weights` is "hub", "none" or a file. As in Detectron2, the batch norms and the first stage are frozen."""
    if not timm.is_model(name):
        raise InputError(f"--trunk {name} is not a timm model. Try resnet50.a1_in1k or regnetx_040.pycls_in1k.")
    try:
        trunk = timm.create_model(name, pretrained=weights == "hub", features_only=True, out_indices=(1, 2, 3, 4))
        if weights not in ("hub", "none"):
            path = Path(weights)
            state = safetensors.torch.load_file(path) if path.suffix == ".safetensors" else read_tensors(path)
            trunk.load_state_dict(
                {
                    key: state.get(key, value) if "num_batches" in key else state[key]
                    for key, value in trunk.state_dict().items()
                }
            )
    except InputError:
        raise
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        raise InputError(
            f"no weights for {name} from {weights} ({error!r:.100}). Give a file of them to --trunk-weights."
        ) from None
    first_stage = trunk.feature_info.module_name(0)  # type: ignore[union-attr, operator]
    for stage_name, stage in trunk.named_children():
        stage.requires_grad_(False)
        if stage_name == first_stage:
            break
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


class BoxDetector(FasterRCNN):
    def __init__(self, args: Namespace, n_classes: int, trunk_weights: str) -> None:
        shortest = round(0.6 * args.size)  # VOS trains on short sides of 480 to 800, and tests on 800
        super().__init__(
            Pyramid(args.trunk, trunk_weights, args.fpn_width),
            min_size=(*range(shortest, args.size, 32), args.size),
            max_size=round(args.size * 1333 / 800),
            rpn_anchor_generator=AnchorGenerator([(32 * 2**level,) for level in range(5)], [(0.5, 1.0, 2.0)] * 5),
            rpn_pre_nms_top_n_train=2 * args.proposals,
            rpn_post_nms_top_n_train=args.proposals,
            rpn_pre_nms_top_n_test=args.proposals,
            rpn_post_nms_top_n_test=args.proposals,
            box_batch_size_per_image=args.rois,
            box_head=TwoMLPHead(args.fpn_width * 7 * 7, args.head_width),
            box_predictor=FastRCNNPredictor(args.head_width, 1 + n_classes),
        )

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
        maps, heads = self.backbone(images.tensors), self.roi_heads
        proposals, rpn = self.rpn(images, maps, targets)
        proposals, _, labels, offsets = heads.select_training_samples(proposals, targets)
        features = heads.box_head(heads.box_roi_pool(maps, proposals, images.image_sizes))
        classification, regression = fastrcnn_loss(*heads.box_predictor(features), labels, offsets)
        boxes = torch.cat(
            [resize_boxes(each, size, [1, 1]) for each, size in zip(proposals, images.image_sizes, strict=True)]
        )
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
        boxes = heads.box_coder.decode_single(
            offsets[rows].unflatten(1, (-1, 4))[torch.arange(len(rows)), labels + 1], proposals[0][rows]
        )
        boxes = clip_boxes_to_image(boxes, size)
        kept = batched_nms(boxes, probabilities[rows, labels], labels, NMS_IOU)[:MAX_BOXES]
        rows, labels = rows[kept], labels[kept]
        return {
            "box": resize_boxes(boxes[kept], size, list(photo.shape[1:])),
            "label": labels,
            "probability": probabilities[rows, labels],
            "top_probability": probabilities[rows].amax(dim=1),
            "features": features[rows],
        }
