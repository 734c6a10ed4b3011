import json

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import CLASSES, ROOT, call
from PIL import Image

import predict
import train_apt
from apt_ood.data import photos
from apt_ood.data.folders import find_photos
from apt_ood.errors import InputError
from apt_ood.scoring.export import centre_view
from apt_ood.scoring.predictor import Predictor


@pytest.mark.parametrize("size", [(50, 30), (31, 77), (32, 32), (33, 32), (190, 143), (7, 9)])
def test_the_traced_crop_is_pillows(size):
    pixels = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    expected = photos.make_view(Image.fromarray(pixels), b"", photos.CENTRE, 32)
    errors = np.abs(centre_view(torch.from_numpy(pixels), 32).numpy() - expected)
    assert errors.max() <= 1 and errors.mean() < 0.02


@pytest.mark.parametrize("score", ["openset", "negwords"])
def test_onnx_runtime_gives_the_predictors_verdicts(training, second, data, tmp_path, score):
    run, file = tmp_path / "run", tmp_path / "model.onnx"
    call(train_apt, *training, "--second-encoder", second, "--output", run)
    with pytest.raises(InputError, match="no threshold"):
        call(predict, run, "--export", file)
    call(predict, run, "--score", score, "--calibrate", data / "val", "--accept", 0.7, "--export", file)
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    assert classes == CLASSES and str(ROOT).encode() not in file.read_bytes()

    paths = find_photos(data / "val") + find_photos(data / "near")
    arrays = [np.asarray(Image.open(path).resize((30 + 3 * n, 70 - n))) for n, path in enumerate(paths)]
    results = Predictor(run, score).predict(arrays)
    for pixels, result in zip(arrays, results, strict=True):
        prediction, value, known = session.run(["prediction", "score", "known"], {"photo": pixels})
        assert (classes[prediction], known, value) == (
            result.prediction,
            result.known,
            pytest.approx(result.score, abs=0.05),
        )
    assert {result.known for result in results} == {True, False}
