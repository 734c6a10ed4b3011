import shutil
import sqlite3
import subprocess

import pytest
import torch
from helpers import call, command, context_of, draw_photo

import train_apt
from apt_ood.clip.backbone import load_backbone
from apt_ood.data import decoding
from apt_ood.data.features import FeatureSource


def features_of(backbone, folder, paths, gb=1, with_regions=True):
    """The features of two views of each photo, and how many had to be encoded."""
    source = FeatureSource(backbone, folder, gb)
    batches = source.stream(([(str(path), 0), (str(path), 1)] for path in paths), with_regions)
    return torch.cat([batch.complete().features for batch in batches]), source.encoded


@pytest.fixture
def paths(data):
    return sorted((data / "val").rglob("*.png"))


def test_a_warm_cache_decodes_nothing_and_changes_nothing(training, run, tmp_path, monkeypatch):
    cached = [*training, "--cache", tmp_path / "cache", "--aux-batch-size", 9]
    call(train_apt, *cached, "--batch-size", 12, "--aux-batch-size", 18, "--output", tmp_path / "cold")
    monkeypatch.setattr(decoding, "decode", None)
    call(train_apt, *cached, "--seed", 2, "--method", "coop", "--output", tmp_path / "other")
    call(train_apt, *training, "--cache", tmp_path / "cache", "--output", tmp_path / "warm")
    assert torch.equal(context_of(tmp_path / "warm"), context_of(run))


def test_another_photo_backbone_or_precision_is_never_served(tiny, weights, other_weights, tmp_path):
    path, cache = draw_photo(tmp_path / "a.png", "before"), tmp_path / "cache"
    before, _ = features_of(tiny, cache, [path])
    assert features_of(tiny, cache, [shutil.copy(path, tmp_path / "moved.png")])[1] == 0
    assert features_of(load_backbone(str(other_weights), "cpu"), cache, [path])[1] == 2
    assert features_of(load_backbone(str(weights), "cpu", "bfloat16"), cache, [path])[1] == 2
    after, encoded = features_of(tiny, cache, [draw_photo(path, "after")])
    assert encoded == 2 and not torch.equal(before, after)


def test_global_features_alone_are_stored_alone(tiny, paths, tmp_path):
    alone, _ = features_of(tiny, tmp_path, paths, with_regions=False)
    database = sqlite3.connect(next(tmp_path.glob("*.sqlite")))
    assert database.execute("SELECT DISTINCT length(data) FROM features").fetchall() == [(2 * 64,)]
    database.close()
    whole, encoded = features_of(tiny, tmp_path, paths)
    assert encoded == len(whole)
    torch.testing.assert_close(whole[:, :1], alone, atol=1e-3, rtol=0)
    assert features_of(tiny, tmp_path, paths, with_regions=False)[1] == 0


def test_a_full_cache_still_serves(tiny, paths, tmp_path, capsys):
    expected, total = features_of(tiny, None, paths)
    features_of(tiny, tmp_path, paths, gb=1e-4)
    again, encoded = features_of(tiny, tmp_path, paths, gb=1e-4)
    assert torch.equal(again, expected) and 0 < encoded < total
    assert next(tmp_path.glob("*.sqlite")).stat().st_size <= 1e5
    assert "--cache-gb" in capsys.readouterr().err


@pytest.mark.parametrize("damage", ["entry", "header", "cut", "schema", "column"])
def test_damage_is_rebuilt(tiny, paths, tmp_path, damage):
    expected, _ = features_of(tiny, tmp_path, paths)
    file = next(tmp_path.glob("*.sqlite"))
    data = file.read_bytes()
    entry = expected[5].half().numpy().tobytes()[:64]
    assert entry in data
    damaged = {"entry": data.replace(entry, bytes(64)), "header": b"x" * 99 + data, "cut": data[:40_000]}
    damaged |= {
        "schema": data.replace(b"CREATE TABLE", b"CREATE \xff\xfeBLE"),
        "column": data.replace(b"checksum", b"chicksum"),
    }
    file.write_bytes(damaged[damage])
    features, encoded = features_of(tiny, tmp_path, paths)
    assert torch.equal(features, expected) and encoded > 0
    assert features_of(tiny, tmp_path, paths)[1] == 0


def test_two_runs_at_once(training, run, tmp_path):
    flags = [*training, "--cache", tmp_path / "cache", "--output"]
    both = [subprocess.Popen(command("train_apt.py", *flags, tmp_path / name), stderr=subprocess.PIPE) for name in "ab"]
    for process, name in zip(both, "ab", strict=True):
        assert b"cache" not in process.communicate(timeout=200)[1]
        torch.testing.assert_close(context_of(tmp_path / name), context_of(run))
