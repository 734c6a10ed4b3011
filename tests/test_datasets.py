"""Folders, lists and class-name files as people have them."""

import unicodedata
from collections import Counter
from pathlib import Path

import pytest

from apt_ood.data import folders
from apt_ood.data.class_names import display_names, match_classes, name_classes, read_class_names
from apt_ood.errors import InputError
from datasets import draw_shots


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def file_names(classes):
    return {label: [Path(path).name for path in paths] for label, paths in classes.items()}


def test_clutter_links_and_nesting(tmp_path):
    root = touch(tmp_path / "set", "a, b/1.JPG", "a, b/deep/er/2.webp", "猫/3.heic", "notes.txt", "猫/Thumbs.db")
    touch(
        root, ".DS_Store", "猫/._3.jpg", "__MACOSX/猫/3.jpg", ".ipynb_checkpoints/4.jpg", "猫/.ipynb_checkpoints/5.png"
    )
    touch(root, unicodedata.normalize("NFD", "café/7.png"))
    (root / "linked").symlink_to(touch(tmp_path / "elsewhere", "6.png"))
    (root / "猫/loop").symlink_to(root)
    expected = {"a, b": ["1.JPG", "2.webp"], "café": ["7.png"], "linked": ["6.png"], "猫": ["3.heic"]}
    assert file_names(folders.labelled_photos(root)) == expected


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "does not exist"),
        (["a/notes.txt"], "no photos"),
        (["a/1.jpg"], "only one class"),
        (["a/1.jpg", "b/1.jpg", "c/.keep"], "no photo: c"),
        (["a/1.jpg", "b/1.jpg", "stray.jpg"], "outside any class folder.*stray.jpg"),
    ],
)
def test_bad_training_folders(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        folders.labelled_photos(touch(tmp_path / "set", *names))


def test_a_dangling_class_link_is_not_passed_over(tmp_path):
    (touch(tmp_path, "a/1.jpg", "b/1.jpg") / "c").symlink_to("unmounted")
    with pytest.raises(InputError, match="c is a link"):
        folders.labelled_photos(tmp_path)


def test_lists(tmp_path):
    touch(tmp_path, "a/my photo 1.jpg", "a/2.jpg", "b/3.jpg", "b/4.jpg")
    lines = ["a/my photo 1.jpg", "", f'"{tmp_path}/a/2.jpg"  ', "b/3.jpg -1", "b/4.jpg\tsea lion\t", "a/my photo 1.jpg"]
    (tmp_path / "list.txt").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    expected = {"a": ["my photo 1.jpg", "2.jpg"], "b": ["3.jpg"], "sea lion": ["4.jpg"]}
    assert file_names(folders.labelled_photos(tmp_path / "list.txt")) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"gone.jpg", "gone.jpg"),
        (b"\npath,label", "line 2"),
        ("1.jpg".encode("utf-16"), "UTF-8"),
        (b"1.jpg\ta\n1.jpg\tb", "two"),
    ],
)
def test_bad_lists(tmp_path, text, message):
    (touch(tmp_path, "1.jpg") / "list.txt").write_bytes(text)
    with pytest.raises(InputError, match=message):
        folders.find_photos(tmp_path / "list.txt")


def test_shots_are_seeded_uniform_and_independent_of_other_classes():
    classes = {"a": list("01234"), "b": list("56789")}
    assert draw_shots(classes, 2, 1)["b"] == draw_shots({"b": classes["b"]}, 2, 1)["b"]
    counts = Counter(photo for seed in range(500) for photo in set(draw_shots(classes, 2, seed)["a"]))
    assert sum(counts.values()) == 1000 and all(160 < counts[photo] < 240 for photo in "01234")
    with pytest.raises(InputError, match=r"--shots 6 .* a \(5\)"):
        draw_shots(classes, 6, 1)


def test_class_names(tmp_path):
    labels, train = ["n01443537", "n01540233"], tmp_path / "imagenet/images/train"
    assert name_classes([*labels, "sea_lion"], train) == ["goldfish", "grosbeak", "sea_lion"]
    (touch(tmp_path, "imagenet/.keep") / "imagenet/classnames.txt").write_text("n01540233 a finch\nn01443537 carp\n")
    assert name_classes(labels, train) == ["carp", "a finch"]
    assert name_classes(["x", "y", "z"], train) == ["x", "y", "z"]
    (tmp_path / "imagenet/classnames.txt").write_text("golden retriever\ngolden eagle\n")
    assert list(read_class_names(tmp_path / "imagenet/classnames.txt").values()) == ["golden retriever", "golden eagle"]
    with pytest.raises(InputError, match="no line for 0, 1"):
        name_classes(["0", "1"], train)
    with pytest.raises(InputError, match="n99999999"):
        name_classes(["n99999999", "y"], tmp_path)


def test_class_name_files_as_saved(tmp_path):
    file = tmp_path / "names.txt"
    file.write_bytes(
        '"b"\t"crane"\tnote\r\n\r\nsea   ocean\r\nsea lion eared seal\r\na crane\r\na crane\r\nc\r\n'.encode(
            "utf-8-sig"
        )
    )
    labels = ["a", "b", "c", "sea", "sea lion"]
    names = name_classes(labels, tmp_path, file)
    assert names == ["crane", "crane", "c", "ocean", "eared seal"]
    assert display_names(labels, names)[:3] == ["crane (a)", "crane (b)", "c"]
    assert match_classes(["b", "crane", "Eared_Seal", "x"], labels, names) == {"b": 1, "Eared_Seal": 4}
    for text, message in [(b"a one", "no line for b"), (b"a one\nb two\na three", "line 3"), (b"a caf\xe9", "UTF-8")]:
        file.write_bytes(text)
        with pytest.raises(InputError, match=message):
            name_classes(["a", "b"], tmp_path, file)


def test_sets_of_one_name_are_told_apart(tmp_path):
    touch(tmp_path, "SUN/images/1.jpg", "Places/images/1.jpg", "x/id/1.jpg", "hard.txt")
    sources = [tmp_path / name for name in ("SUN/images", "Places/images", "x/id", "hard.txt")]
    assert folders.set_names(sources) == ["SUN/images", "Places/images", "x/id", "hard"]
