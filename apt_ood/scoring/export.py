"""A calibrated Predictor as one ONNX file, traced from the code that it runs itself."""

import json
import logging
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from apt_ood import files
from apt_ood.clip.backbone import build_backbone
from apt_ood.clip.siglip import load_siglip
from apt_ood.data.features import as_batch
from apt_ood.errors import InputError
from apt_ood.scoring.predictor import Predictor

OPSET = 20


def resampling(pixels: Tensor, length: Tensor, shortest: Tensor, side: int) -> Tensor:
    """[side, length]: Pillow's bicubic resize and the centre crop along one axis. `pixels` counts that axis."""
    resized = (side * length / shortest).floor()
    centres = (((resized - side) / 2).round() + torch.arange(side) + 0.5) * (length / resized)
    x = ((pixels + 0.5 - centres[:, None]) / (length / resized).clamp(min=1)).abs().float()
    weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (((x - 5) * x + 8) * x - 4) * (x < 2))
    return weights / weights.sum(dim=1, keepdim=True)


def centre_view(photo: Tensor, side: int) -> Tensor:
    """photos.make_view()'s scoring view in tensor operations, for [height, width, 3] of any size."""
    rows, columns = (torch.arange(size).double() for size in photo.shape[:2])
    height, width = rows[-1] + 1, columns[-1] + 1
    down, across = (resampling(axis, axis[-1] + 1, torch.minimum(height, width), side) for axis in (rows, columns))
    narrow = (photo.permute(2, 0, 1).float() @ across.T).round().clamp(0, 255)  # Pillow rounds after each pass
    return (down @ narrow).round().clamp(0, 255).permute(1, 2, 0)


class Verdicts(torch.nn.Module):
    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.predictor = predictor

    def forward(self, photo: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        predictor = self.predictor
        outputs: dict[str, Tensor] = {}
        pixels = centre_view(photo, predictor.source.backbone.image.resolution)[None]
        for encoder in predictor.source.encoders(not predictor.is_open_set, predictor.is_open_set):
            outputs |= encoder.encode(pixels)
        scores, logits = predictor.scorer(as_batch(outputs, [], {}))[predictor.score]
        return logits[0].argmax(), scores[0].float(), scores[0] >= (predictor.threshold or 0)


def write_onnx(run: Path, path: Path, score: str | None, **model: Any) -> None:
    if not find_spec("onnxscript"):
        raise InputError("--export needs the extra of that name: pip install '.[export]'")
    with warnings.catch_warnings(action="ignore"), torch.backends.mkldnn.flags(enabled=False):
        forget_encoders()  # those hold their weights in oneDNN's layout
        model |= {"device": "cpu", "precision": "float32", "cache": None}
        predictor = Predictor(run, score, **model)
        forget_encoders()
        if predictor.threshold is None:
            raise InputError(
                f"{run} has no threshold to export. Add --calibrate DIR, with held-out photos of its classes."
            )
        verdicts, photo = Verdicts(predictor).eval(), torch.zeros(300, 400, 3, dtype=torch.uint8)
        verdicts(photo)  # makes whatever is made on first use
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        options: dict[str, Any] = {"input_names": ["photo"], "output_names": ["prediction", "score", "known"]}
        options["dynamic_shapes"] = {"photo": {0: torch.export.Dim("height"), 1: torch.export.Dim("width")}}
        program = torch.onnx.export(verdicts, (photo,), opset_version=OPSET, dynamo=True, verbose=False, **options)
    assert program
    classes = json.dumps(predictor.scorer.display_names)
    program.model.metadata_props.update(
        classes=classes, score=predictor.score, threshold=repr(predictor.threshold), format="1"
    )
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # tracebacks, with the paths of this machine
    files.write_bytes(path, program.model_proto.SerializeToString())


def forget_encoders() -> None:
    build_backbone.cache_clear()
    load_siglip.cache_clear()
