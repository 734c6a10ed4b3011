import hashlib
import shutil
import tarfile
from pathlib import Path

import pytest
from helpers import SHARED, call, draw_classes, draw_photo, needs_shared, read_csv, snapshot
from PIL import Image

import build_aux
from apt_ood import files
from apt_ood.curation import likeness, rules, sources
from apt_ood.curation.likeness import Look
from apt_ood.errors import InputError
from apt_ood.scoring.vocabulary import nouns

WNIDS = ["n01540233", "n00480885", "n01489920"]


def build(folder, *flags):
    """The names of the photos kept, and the reason for each one dropped."""
    call(build_aux, *flags, "--output", folder / "aux.txt")
    kept = [Path(line).name for line in (folder / "aux.txt").read_text().splitlines()]
    return kept, {Path(row["path"]).name: row["reason"] for row in read_csv(folder / "aux.audit.csv")}


def test_classes_go_by_name_wnid_synonym_and_exclusion(tmp_path):
    pool = draw_classes(tmp_path / "pool", ["Sea-Lion", "n01443537", "tincA tinca", "fox", "mug", "kite"], 1)
    draw_photo(pool / "loose.png")
    draw_photo(pool / "unwanted.png")
    inside = draw_classes(tmp_path / "id", ["sea_lion", "goldfish", "n01440764"], 1)
    (tmp_path / "exclude.txt").write_text("MUG, unwanted.png\n")
    before = snapshot(pool)
    tests = ["--id", inside, "--ood", draw_classes(tmp_path / "ood", ["fox"], 1)]
    kept, dropped = build(
        tmp_path, "--source", pool, *tests, "--exclude", tmp_path / "exclude.txt", "--curate", "names"
    )
    assert kept == ["loose.png", "kite_0.png"] and snapshot(pool) == before
    assert sorted(dropped.values()) == ["excluded"] * 2 + ["same class"] * 4


def test_wnids_that_only_share_a_word_are_different_classes():
    shark, machine = "n01486010", "n04428191"
    tests = [{machine: []}]
    assert rules.aliases(shark) & rules.aliases(machine)
    assert list(rules.by_name({shark: ["fish"], machine: ["same"]}, tests, ["thresher"])) == ["same"]


def test_copies_and_unreadable_photos_go_and_a_changed_pool_is_curated_again(data, test_sets, model, tmp_path, capsys):
    pool = shutil.copytree(data / "aux", tmp_path / "pool")
    flags = ["--source", pool, *test_sets, *model, "--look-alike", 1, "--duplicate", 0.99]
    assert build(tmp_path, *flags)[1] == {}
    build(tmp_path, *flags)
    assert "up to date" in capsys.readouterr().out
    Image.open(data / "far/sand/sand_0.png").save(pool / "copy.jpg", quality=98, subsampling=0)
    (pool / "mug/broken.jpg").touch()
    kept, dropped = build(tmp_path, *flags)
    assert len(kept) == 9 and dropped == {"copy.jpg": "near-duplicate", "broken.jpg": "unreadable"}


def test_weights_replaced_in_place_are_noticed(data, test_sets, weights, other_weights, tmp_path, capsys):
    for each in (weights, other_weights):
        backbone = shutil.copy(each, tmp_path / "clip.safetensors")
        build(
            tmp_path,
            "--source",
            data / "aux",
            *test_sets,
            "--backbone",
            backbone,
            "--activation=quickgelu",
            "--look-alike=1",
            "--duplicate=1",
        )
        assert "Kept 9 photos" in capsys.readouterr().out


def test_whole_classes_go_by_majority_and_by_nearness():
    pool = {"a": list("01234"), "b": list("56789"), "c": ["x"]}
    looks = {path: Look("", 0.5, 0, 0.1, [("cat", 0.9 if path in "01256" else 0)]) for path in "0123456789"}
    looks["x"] = Look("", 0.5, 0, 0.4, [("cat", 0)])
    assert rules.without(pool, rules.by_looks(pool, looks, [0.5], 0.9)) == {"b": list("789"), "c": ["x"]}
    assert list(rules.nearest_classes(pool, looks, 1)) == ["x"]


@needs_shared
def test_real_clip_finds_planted_photos(tmp_path, monkeypatch):
    monkeypatch.setattr(likeness, "nouns", lambda: nouns()[::8])  # all of them take a minute
    wardrobe, pool = SHARED / "photos/wardrobe", tmp_path / "pool"
    pool.mkdir()
    for label in ("hat", "pants"):
        (tmp_path / "id" / label).mkdir(parents=True)
        for path in sorted((wardrobe / "val" / label).iterdir())[:4]:
            shutil.copy(path, tmp_path / "id" / label)
        for other in sorted((wardrobe / "train" / label).iterdir())[:4]:
            shutil.copy(other, pool)
    Image.open(path).resize((200, 200)).save(pool / "copy.jpg", quality=70)
    shutil.copy(min((SHARED / "photos/mini100/ood/flowers").iterdir()), pool / "flower.jpg")
    kept, dropped = build(tmp_path, "--source", pool, "--id", tmp_path / "id")
    assert "flower.jpg" in kept and dropped["copy.jpg"] == "near-duplicate"
    assert list(dropped.values()).count("look-alike") > 4  # most of the 8; looks alone do not catch all


@pytest.mark.parametrize("layout", ["folders", "tars", "21k-p"])
def test_layouts_of_imagenet_21k(tmp_path, layout):
    folders, source = draw_classes(tmp_path / "folders", WNIDS, 12, ".JPEG"), tmp_path / layout
    source.mkdir(exist_ok=True)
    for wnid, part in zip(WNIDS, ["train", "small_classes", "train"], strict=True):
        if layout == "tars":
            with tarfile.open(source / f"{wnid}.tar", "w") as tar:
                for path in (folders / wnid).iterdir():
                    tar.add(path, f"./{path.name}")
        elif layout == "21k-p":
            moved = shutil.copytree(folders / wnid, source / f"imagenet21k_{part}" / wnid)
            (source / "imagenet21k_val" / wnid).mkdir(parents=True)
            shutil.move(moved / f"{wnid}_10.JPEG", source / "imagenet21k_val" / wnid)
    (source / "n00000001.tar").write_text("not asked for, so never opened")
    (tmp_path / "classes.txt").write_text("\n".join([*WNIDS[:2], "n00000002", "n00000003"]))
    flags = ["--source", source, "--classes", tmp_path / "classes.txt", "--per-class", 3, "--curate", "none"]
    with pytest.raises(InputError, match="lacks 2 .* n00000002 n00000003"):
        build(tmp_path, *flags)
    kept, _ = build(tmp_path, *flags, "--allow-missing")
    assert kept == [f"{wnid}_{number}.JPEG" for wnid in sorted(WNIDS[:2]) for number in (0, 1, 10)]
    assert len(list(tmp_path.glob("aux.photos/*/*.JPEG"))) == (6 if layout == "tars" else 0)


def test_a_tar_writes_nothing_outside_its_folder(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for name in ("../out.png", "deep/in.png"):
            tar.add(draw_photo(tmp_path / "photo.png"), name)
    assert sources.unpack(tmp_path / "a.tar", tmp_path / "to/a", None) == [str(tmp_path / "to/a/in.png")]
    assert {path.name for path in snapshot(tmp_path / "to")} == {"in.png", files.LEDGER}


def test_downloaded_lists_are_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "LISTS_URL", tmp_path.as_uri())
    monkeypatch.setitem(sources.WNID_LISTS, "imagenet-extra", ("list", hashlib.sha256(b"n1\nn2\n").hexdigest()))
    with pytest.raises(InputError, match="could not download"):
        sources.read_class_list("imagenet-extra")
    (tmp_path / "list").write_bytes(b"n1\nn3\n")
    with pytest.raises(InputError, match="SHA-256"):
        sources.read_class_list("imagenet-extra")
    (tmp_path / "list").write_bytes(b"n1\nn2\n")
    assert sources.read_class_list("imagenet-extra") == ["n1", "n2"]


@needs_shared
def test_the_pinned_checksums_are_the_lists():
    for name, sha256 in sources.WNID_LISTS.values():
        assert hashlib.sha256((SHARED / "lists" / name).read_bytes()).hexdigest() == sha256
