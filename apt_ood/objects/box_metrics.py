"""mAP from pycocotools, the probability with which VOS picks the boxes to be judged, and unknowns let through."""

import contextlib
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.ops import box_iou

from apt_ood.data.lists import comparable
from apt_ood.objects.sets.scenes import Scene, indices_by_name

Boxes = dict[str, np.ndarray]  # one photo's detections: box, label, probability, top_probability, score


def _as_coco(photos: int, classes: int, items: list[dict[str, Any]]) -> COCO:
    for number, item in enumerate(items, start=1):
        left, top, right, bottom = item["bbox"]
        item.update(id=number, bbox=[left, top, right - left, bottom - top], area=(right - left) * (bottom - top))
    coco = COCO()
    images, categories = ([{"id": n} for n in range(count)] for count in (photos, classes))
    coco.dataset = {"images": images, "categories": categories, "annotations": items}
    coco.createIndex()
    return coco


def detection_quality(scenes: Sequence[Scene], detections: Sequence[Boxes], classes: int) -> dict[str, float]:
    truth = [
        {"image_id": number, "category_id": label, "bbox": box, "iscrowd": int(crowd)}
        for number, scene in enumerate(scenes)
        for label, box, crowd in zip(scene.labels, scene.boxes, scene.crowds, strict=True)
    ]
    found = [
        {"image_id": number, "category_id": int(label), "bbox": box.tolist(), "score": float(probability)}
        for number, boxes in enumerate(detections)
        for label, box, probability in zip(boxes["label"], boxes["box"], boxes["probability"], strict=True)
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(_as_coco(len(scenes), classes, truth), _as_coco(len(scenes), classes, found), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()

    # VOS: average over IoU thresholds (all areas, 100 boxes); take each class's score at its best F1; average those.
    precision, scores = (evaluation.eval[name][:, :, :, 0, -1].mean(axis=0) for name in ("precision", "scores"))
    recall = evaluation.params.recThrs[:, None]
    f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-12)
    best = scores[f1.argmax(axis=0), np.arange(classes)]
    best = best[best > 0]  # pycocotools has -1 for a class with no box
    threshold = round(float(best.mean()), 4) if len(best) else 0.0
    mean_ap, mean_ap50 = (100 * evaluation.stats[:2]).tolist()
    return {"map": mean_ap, "map50": mean_ap50, "box_threshold": threshold}


def unknown_accepted(scenes: Sequence[Scene], judged: Sequence[Boxes], classes: Sequence[str]) -> float | None:
    """The percentage of annotated objects of other classes that get a known box, at an IoU of 0.5."""
    known, hits = indices_by_name(classes), []
    for scene, boxes in zip(scenes, judged, strict=True):
        objects = zip(scene.boxes, scene.names, scene.crowds, strict=True)
        unknown = torch.tensor([box for box, name, crowd in objects if not crowd and comparable(name) not in known])
        hits += (box_iou(unknown.view(-1, 4), torch.tensor(boxes["box"][boxes["known"]])) >= 0.5).any(dim=1).tolist()
    return 100 * float(np.mean(hits)) if hits else None
