"""The paper's benchmarks in a data root laid out as CoOp, MCM, GalLoP, MOS or Kaggle has it; and OpenOOD's."""

import csv
from dataclasses import dataclass, field
from pathlib import Path

from apt_ood import files
from apt_ood.curation.sources import read_pool
from apt_ood.data import folders
from apt_ood.data.class_names import find_class_name_file
from apt_ood.data.lists import UNLABELLED
from apt_ood.errors import InputError, first_few
from apt_ood.paper.figures import HARD_SET, STANDARD_SETS

IMAGENET_FOLDERS = (  # each holds train and val
    *("imagenet/images", "ImageNet", "Imagenet", "imagenet", "id_data/ILSVRC-2012"),
    *("ILSVRC/Data/CLS-LOC", "imagenet/ILSVRC/Data/CLS-LOC"),
)
OOD_PARENTS = (".", "ImageNet_OOD_dataset", "ood_data")
OOD_FOLDERS = {name: (name,) for name in STANDARD_SETS} | {"Textures": ("dtd/images", "Texture", "Textures")}
SIZES = dict.fromkeys(STANDARD_SETS, 10_000) | {"Textures": 5_640, "ImageNet-1k": 50_000, HARD_SET: 50_000}
OPENOOD_NEAR, OPENOOD_FAR = ("ssb_hard", "ninco"), ("inaturalist", "textures", "openimage_o")
HARD_PHOTOS_A_CLASS = 50
CLASS_COUNT = 1000

# MCM's subsets and their names (Ming et al., NeurIPS 2022).
IMAGENET_10 = {
    **{"n01530575": "brambling bird", "n01641577": "bull frog", "n02107574": "swiss mountain dog"},
    **{"n02123597": "Siamese cat", "n02389026": "horse", "n02422699": "antelope", "n03095699": "container ship"},
    **{"n03417042": "garbage truck", "n04285008": "sports car", "n04552348": "warplane"},
}
IMAGENET_20 = {
    **{"n01630670": "common newt", "n01631663": "eft", "n01632458": "spotted salamander", "n01693334": "green lizard"},
    **{"n01697457": "African crocodile", "n02114367": "timber wolf", "n02120079": "Arctic fox"},
    **{
        "n02132136": "brown bear",
        "n02317335": "starfish",
        "n02391049": "zebra",
        "n02782093": "balloon",
        "n02917067": "bullet train",
    },
    **{"n02951358": "canoe", "n03773504": "missile", "n03785016": "moped", "n04147183": "sailboat"},
    **{"n04252077": "snowmobile", "n04266014": "space shuttle", "n04310018": "steam locomotive", "n04389033": "tank"},
}


@dataclass
class Task:
    """One ID set and its OOD sets, as folders or lists."""

    runs_folder: str  # tasks with the same classes share their runs
    train: Path
    id: Path
    ood: list[Path]
    hard: list[Path] = field(default_factory=list)  # OOD sets that stay out of the average
    classnames: Path | None = None


class DataRoot:
    """Finds the sets, and writes a list for each into `lists`, so that every layout looks alike to the stages."""

    def __init__(self, root: Path, lists: Path, with_standard_sets: bool) -> None:
        self.root, self.lists = root.absolute(), lists
        self.departures: list[str] = []  # the ways in which this is not the paper's data
        wanted = {"ImageNet": [f"{folder}/train" for folder in IMAGENET_FOLDERS]}
        for name, known_as in OOD_FOLDERS.items() if with_standard_sets else ():
            wanted[name] = [str(Path(parent, folder)) for parent in OOD_PARENTS for folder in known_as]
        places = ((name, self.root / path) for name, paths in wanted.items() for path in reversed(paths))
        found = {name: folder for name, folder in places if folder.is_dir()}
        if missing := [f"{name} (as {paths[0]})" for name, paths in wanted.items() if name not in found]:
            raise InputError(f"--data {root} lacks {', '.join(missing)}. docs/data.md says where to get each set.")

        self.train = found.pop("ImageNet")
        self.labels = [Path(folder).name for folder in folders.scan(self.train)[1]]
        if len(self.labels) != CLASS_COUNT:
            self.departures.append(f"ImageNet has {len(self.labels):,} classes, not {CLASS_COUNT:,}")
        self.val_classes = self._read_val(self.train.parent / "val")
        self.val = self.write("ImageNet-1k", self.val_classes)
        self.standard = [self.write(name, folders.photos_by_class(folder)) for name, folder in found.items()]
        for path in (self.val, *self.standard):
            self.check_size(path.stem, path)

    def _read_val(self, folder: Path) -> dict[str, list[str]]:
        classes = folders.photos_by_class(folder)
        if UNLABELLED not in classes:
            return classes
        candidates = (parent / "LOC_val_solution.csv" for parent in (self.root, *folder.parents[:4]))
        if not (solution := next(filter(Path.is_file, candidates), None)):
            raise InputError(f"{folder} has no labels: put Kaggle's LOC_val_solution.csv in {self.root}.")
        with open(solution, encoding="utf-8-sig", errors="replace", newline="") as file:
            wnids = {row[0].strip(): row[1].strip().partition(" ")[0] for row in csv.reader(file) if len(row) > 1}
        if unlisted := [path for path in classes[UNLABELLED] if Path(path).stem not in wnids]:
            raise InputError(f"{solution} has no row for {first_few(unlisted, 3)}. Use Kaggle's file as it comes.")
        for path in classes.pop(UNLABELLED):
            classes.setdefault(wnids[Path(path).stem], []).append(path)
        return classes

    def write(self, name: str, classes: dict[str, list[str]]) -> Path:
        files.write_lines(self.lists / f"{name}.txt", folders.list_lines(classes))
        return self.lists / f"{name}.txt"

    def check_size(self, name: str, source: Path) -> None:
        if (count := len(folders.find_photos(source))) != SIZES[name]:
            self.departures.append(f"{name} has {count:,} photos, not the benchmark's {SIZES[name]:,}")

    def build_hard_set(self, imagenet21k: Path, wnids: list[str]) -> None:
        pool = read_pool(imagenet21k, wnids, HARD_PHOTOS_A_CLASS, self.lists / f"{HARD_SET}.photos", True)
        self.check_size(HARD_SET, self.write(HARD_SET, pool))

    def _subset(self, wnids: dict[str, str], split: str) -> dict[str, list[str]]:
        if missing := [wnid for wnid in wnids if wnid not in self.labels or wnid not in self.val_classes]:
            raise InputError(f"ImageNet-{len(wnids)} needs the classes {' '.join(missing)}, which {self.root} lacks.")
        return {wnid: folders.walk(self.train / wnid) if split == "train" else self.val_classes[wnid] for wnid in wnids}

    def task(self, name: str, classnames: Path | None) -> Task:
        hard_set = self.lists / f"{HARD_SET}.txt"
        if not name.startswith("imagenet"):
            ood, hard = self.standard if "standard" in name else [], [hard_set] if "hard" in name else []
            return Task("imagenet1k", self.train, self.val, ood, hard, classnames or find_class_name_file(self.train))
        # MCM's code takes ImageNet-20's val split as the OOD set, but ImageNet-10's train split.
        pairs = {"imagenet10": (IMAGENET_10, IMAGENET_20, "val"), "imagenet20": (IMAGENET_20, IMAGENET_10, "train")}
        own, other, split = pairs[name]
        files.write_lines(self.lists / f"{name}-names.txt", (f"{wnid} {words}" for wnid, words in own.items()))
        train, val = (self.write(f"{name}-{part}", self._subset(own, part)) for part in ("train", "val"))
        ood_list = self.write(f"ImageNet-{len(other)}", self._subset(other, split))
        return Task(name, train, val, [], [ood_list], self.lists / f"{name}-names.txt")


def openood_task(root: Path, classnames: Path | None) -> Task:
    """OpenOOD 1.5's ImageNet-1k benchmark, read where it lies. Its near sets are the hard ones."""
    lists = (root / "data" if (root / "data").is_dir() else root) / "benchmark_imglist/imagenet"
    far, near = ([lists / f"test_{name}.txt" for name in names] for names in (OPENOOD_FAR, OPENOOD_NEAR))
    task = Task("openood", lists / "train_imagenet.txt", lists / "test_imagenet.txt", far, near, classnames)
    if missing := [str(path) for path in (task.train, task.id, *far, *near) if not path.is_file()]:
        raise InputError(f"--data {root} lacks {first_few(missing)}. Give OpenOOD's data folder; see docs/data.md.")
    return task
