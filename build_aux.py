"""Stage 1: curate auxiliary outliers. Writes a list for train_apt.py --aux, and an audit of what went and why.

    python build_aux.py --source pool --id data/val --ood data/textures data/scenes --output aux.txt
    python build_aux.py --source imagenet21k --classes imagenet-1k-ood --per-class 50 --curate none --output hard.txt

It drops the classes that are ID or OOD classes, the photos that look like one to CLIP, and copies of test photos.
"""

import argparse
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from apt_ood import cli
from apt_ood.errors import InputError

DUPLICATE = 0.96


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = cli.new_parser(__doc__)
    add = parser.add_argument
    add("--source", type=Path, required=True, metavar="DIR", help="class folders, a tar a class, photos, or a list")
    add("--id", type=Path, metavar="DIR", help="the ID test photos, in class folders")
    add("--ood", type=Path, nargs="+", action="extend", default=[], metavar="DIR", help="the OOD test sets")
    add("--test", type=Path, nargs="+", action="extend", default=[], metavar="DIR", help="as --ood, bar --drop-classes")
    add(
        "--output",
        type=cli.file_ending(".txt"),
        required=True,
        metavar="FILE.txt",
        help="the list; the audit goes beside it",
    )
    add("--classnames", type=Path, metavar="FILE", help="lines of an ID class folder and its name")
    add("--classes", metavar="LIST", help="take only these: imagenet-extra, imagenet-1k-ood, or a file with one a line")
    add("--allow-missing", action="store_true", help="go on without the --classes that the source lacks")
    add("--per-class", type=cli.positive_int, help="take each class's first photos by name (default: all)")
    add("--exclude", type=Path, metavar="FILE", help="wnids, class names or photo file names to drop, one a line")
    add("--curate", choices=["all", "names", "none"], default="all", help="names: open no photo; none: for a test set")
    add("--look-alike", type=cli.fraction, help="most probability of tested classes (default: 0.01 + 0.0001 a class)")
    add("--duplicate", type=cli.fraction, default=DUPLICATE, help="most cosine to a test photo, whatever the pixels")
    add("--drop-classes", type=cli.natural_int, default=0, help="drop classes nearest to --ood until so many are gone")
    cli.add_model_flags(parser, with_second=False)
    args = parser.parse_args(argv)
    if args.curate != "none" and not args.id:
        parser.error("--id is required, unless with --curate none")
    if args.drop_classes and not (args.ood and args.curate == "all"):
        parser.error("--drop-classes needs --ood and --curate all")
    return args


if __name__ == "__main__":
    cli.before_imports(parse_args)

import hashlib
from itertools import chain

from apt_ood import files
from apt_ood.curation import rules
from apt_ood.curation.sources import read_class_list, read_pool
from apt_ood.data import folders, photos
from apt_ood.data.class_names import find_class_name_file, name_classes
from apt_ood.data.features import open_features
from apt_ood.data.folders import Classes, all_photos
from apt_ood.data.lists import read_entries

FORMAT = 1


def fingerprint(settings: object, backbone: str | None, sets: Sequence[Classes]) -> str:
    """Changes when a flag or a file does: looking at a large pool takes too long to repeat for nothing."""
    digest = hashlib.sha256(repr((settings, backbone, [list(classes) for classes in sets])).encode())
    for path in chain([backbone] if backbone and os.path.isfile(backbone) else [], *map(all_photos, sets)):
        status = os.stat(path) if os.path.exists(path) else None
        digest.update(repr((os.path.abspath(path), status and (status.st_size, status.st_mtime_ns))).encode())
    return digest.hexdigest()


def build(
    source: Path,
    output: Path,
    id: Path,
    ood: Sequence[Path] = (),
    test: Sequence[Path] = (),
    classnames: Path | None = None,
    classes: str | None = None,
    allow_missing: bool = False,
    per_class: int | None = None,
    exclude: Path | None = None,
    curate: str = "all",
    look_alike: float | None = None,
    duplicate: float = DUPLICATE,
    drop_classes: int = 0,
    **model: Any,
) -> None:
    """The whole stage, with the flags as named arguments."""
    audit, record, unpacked = map(output.with_suffix, (".audit.csv", ".inputs.json", ".photos"))
    inputs = [source, id, *ood, *test, classnames, id and find_class_name_file(id), exclude, classes]
    files.keep_apart([output, audit, record, unpacked, model.get("cache")], inputs)

    tests = [] if curate == "none" else [folders.photos_by_class(path) for path in (id, *ood, *test)]
    id_names = name_classes([label for label in tests[0] if label], id, classnames) if tests else []
    exclusions = read_entries(exclude) if exclude else []
    wanted = read_class_list(classes) if classes else None
    pool = read_pool(source, wanted, per_class, unpacked, allow_missing)

    settings = exclusions, id_names, curate, look_alike, duplicate, drop_classes, len(ood)
    state = {"format": FORMAT, "inputs": fingerprint(settings, model.get("backbone"), [pool, *tests])}
    if all(map(Path.exists, (output, audit, record))) and files.read_json(record) == state:
        print(f"{output} is up to date.")
        return

    files.prepare([output, audit, record])
    drops = rules.by_exclusion(pool, exclusions) | rules.by_name(pool, tests, id_names)
    if curate == "all" and (remaining := rules.without(pool, drops)):
        photos.check_photos(chain(*map(all_photos, tests)))
        looks, limits = rules.look_at_pool(open_features(**model), remaining, tests, len(ood), id_names, look_alike)
        drops |= rules.by_looks(remaining, looks, limits, duplicate)
        remaining = rules.without(remaining, drops)
        drops |= rules.nearest_classes(remaining, looks, drop_classes - (len(pool) - len(remaining)))

    kept = all_photos(rules.without(pool, drops))
    rows = ([path, label, *drops[path]] for label, paths in pool.items() for path in paths if path in drops)
    files.write_csv(audit, ["path", "class", "reason", "detail"], rows)
    if not kept:
        record.unlink(missing_ok=True)
        raise InputError(f"nothing of --source {source} is left; {audit} says why. Use photos of other classes.")
    files.write_lines(output, map(os.path.abspath, kept))
    files.write_json(record, state)
    counts = Counter(reason for reason, _ in drops.values())
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in counts.items())
    print(f"Kept {len(kept):,} photos in {output}. Dropped: {reasons or 'none'} (see {audit}).")


def main(argv: Sequence[str] | None = None) -> None:
    build(**vars(parse_args(argv)))


if __name__ == "__main__":
    cli.run(main)
