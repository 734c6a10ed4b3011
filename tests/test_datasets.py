"""Folders, lists and class-name files as people have them."""

import csv
import random
import unicodedata
from collections import Counter
from pathlib import Path

import pytest

from apt_ood.data import folders
from apt_ood.data.class_names import display_names, match_classes, name_classes, read_class_names
from apt_ood.data.lists import read_list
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
        (b"file,colour,size\n1.jpg,red,2", "Call just one of them label"),
        (b"1.jpg,caf\xe9", "UTF-8"),
        (b"1.jpg" + b" " * 120_000 + b"x", "line 1 has over"),
        ("1.jpg".encode("utf-16"), "UTF-8"),
        (b"1.jpg\ta\n1.jpg\tb", "two"),
    ],
    ids=range(7),
)
def test_bad_lists(tmp_path, text, message):
    (touch(tmp_path, "1.jpg") / "list.txt").write_bytes(text)
    with pytest.raises(InputError, match=message):
        folders.find_photos(tmp_path / "list.txt")


def random_label(generator):
    return " ".join(
        generator.choices(["cat", "sea", "é", "猫", "a,b", "x;y", '5"', "-1", "7"], k=generator.randint(1, 3))
    )


def save_table(file, rows, generator, delimiter):
    """As some spreadsheet might."""
    quoting, ending = generator.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), generator.choice(["\n", "\r\n", "\r"])
    rows = [*rows, *[[""] * len(rows[0])] * generator.randint(0, 2)]
    with open(file, "w", encoding=generator.choice(["utf-8", "utf-8-sig"]), newline="") as stream:
        csv.writer(stream, delimiter=delimiter, quoting=quoting, lineterminator=ending).writerows(rows)


@pytest.mark.parametrize("seed", range(150))
def test_any_label_table_reads_back(tmp_path, seed):
    generator = random.Random(seed)
    truth = {f"{random_label(generator)} {n}.jpg": random_label(generator) for n in range(generator.randint(1, 6))}
    touch(tmp_path, *(f"images/{name}" for name in truth))
    prefix, notes = generator.choice(["", "images/", "images\\", f"{tmp_path}/images/"]), ["", "blurry"]
    rows = [[prefix + name, label, generator.choice(notes), n] for n, (name, label) in enumerate(truth.items())]
    if generator.random() < 0.7:  # with a header, the columns may come in any order
        header = [generator.choice(["filename", "Image Path"]), generator.choice(["label", "Class"]), "note", "id"]
        order = generator.sample(range(width := generator.randint(2, 4)), width)
        rows = [[row[column] for column in order] for row in (header, *rows)]
    save_table(tmp_path / "list.csv", rows, generator, generator.choice(",;\t"))
    assert read_list(tmp_path / "list.csv") == {f"{tmp_path}/images/{name}": label for name, label in truth.items()}


@pytest.mark.parametrize("seed", range(150))
def test_any_name_table_reads_back(tmp_path, seed):
    generator, file = random.Random(seed), tmp_path / "classnames.txt"
    form = generator.choice(["{}", "n0144353{}", "part {}", "A-{}"])
    truth = {form.format(n): "a " + random_label(generator) for n in range(generator.randint(2, 6))}
    rows = generator.sample(list(truth.items()), len(truth))
    if (delimiter := generator.choice([",", ";", "\t", " ", ": "])) in (" ", ": "):
        file.write_text("\n".join(map(delimiter.join, rows)))
    else:
        save_table(file, [("id", "name")] * generator.randint(0, 1) + rows, generator, delimiter)
    assert name_classes(list(truth), tmp_path) == list(truth.values())


def test_an_empty_cell_shifts_nothing(tmp_path):
    touch(tmp_path, "cat/1.jpg", "cat/2.jpg", "misc/3.jpg")
    (tmp_path / "list.txt").write_text("cat/1.jpg\tcat\tok\ncat/2.jpg\t\tblurry\nmisc/3.jpg\t\tdark\n")
    assert file_names(folders.photos_by_class(tmp_path / "list.txt")) == {"": ["3.jpg"], "cat": ["1.jpg", "2.jpg"]}
    (tmp_path / "names.txt").write_text("cat\t\ta note\ndog\thound\n")
    assert name_classes(["cat", "dog"], tmp_path, tmp_path / "names.txt") == ["cat", "hound"]


def test_an_archive_is_not_read_as_a_list(tmp_path):
    with open(tmp_path / "photos.tar", "wb") as file:
        file.truncate(3 * 10**9)
    with pytest.raises(InputError, match="photos.tar is too large.*unpack"):
        folders.find_photos(tmp_path / "photos.tar")


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("lernen/cat lernen/dog pruefen/cat pruefen/dog", "root: lernen, pruefen would be the classes"),
        ("Train/cat Train/dog unlabelled", "such as .*set/Train"),
        ("train valid", "root"),
        ("Cat cat dog", "several ways: Cat, cat"),
        ("train bus", None),
        ("cat/train cat/test dog/train dog/test", None),
        ("cat/siamese cat/tabby dog/beagle dog/poodle", None),
        (" ".join(f"{name}/{time}" for name in "abcdef" for time in ("day", "night")), None),
    ],
)
def test_folders_that_only_look_like_classes(tmp_path, layout, message):
    root = touch(tmp_path / "set", *(f"{folder}/1.jpg" for folder in layout.split()))
    labels = list(folders.labelled_photos(root))
    if message:
        with pytest.raises(InputError, match=message):
            name_classes(labels, root)
        (root / "classnames.txt").write_text("\n".join(labels))
    assert name_classes(labels, root) == labels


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
