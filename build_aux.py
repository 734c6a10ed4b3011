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

import cli
from cli import InputError


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = cli.new_parser(__doc__)
    add = parser.add_argument
    add("--source", type=Path, required=True, metavar="DIR", help="class folders, a tar a class, photos, or a list")
    add("--id", type=Path, metavar="DIR", help="the ID test photos, in class folders")
    add("--ood", type=Path, nargs="+", action="extend", default=[], metavar="DIR", help="the OOD test sets")
    add(
        "--test",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="DIR",
        help="like --ood, but not for --drop-classes",
    )
    add("--output", type=Path, required=True, metavar="FILE.txt", help="the list; the audit goes beside it")
    add("--classnames", type=Path, metavar="FILE", help="lines of an ID class folder and its name")
    add("--classes", metavar="LIST", help="take only these: imagenet-extra, imagenet-1k-ood, or a file with one a line")
    add("--allow-missing", action="store_true", help="go on without the --classes that the source lacks")
    add("--per-class", type=cli.positive_int, help="take each class's first photos by name (default: all)")
    add("--exclude", type=Path, metavar="FILE", help="wnids, class names or photo file names to drop, one a line")
    add("--curate", choices=["all", "names", "none"], default="all", help="names: open no photo; none: for a test set")
    add(
        "--look-alike",
        type=cli.fraction,
        help="most probability of ID or OOD classes (default: 0.01 + 0.0001 a class)",
    )
    add("--duplicate", type=cli.fraction, default=0.96, help="most cosine to a test photo, whatever the pixels")
    add(
        "--drop-classes",
        type=cli.natural_int,
        default=0,
        help="drop the classes nearest to --ood until so many are gone",
    )
    cli.add_model_flags(parser)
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

import curation
import datasets
import files
import likeness
import photos
from aux_sources import read_class_list, read_pool
from backbone import HUB_REPOSITORIES, load_backbone
from class_names import WNID, name_classes, read_lines, synonyms
from datasets import Classes, all_photos
from features import FeatureSource

FORMAT = 1


def fingerprint(args: argparse.Namespace, exclusions: list[str], names: list[str], sets: Sequence[Classes]) -> str:
    """Changes when a flag or a file does: looking at a large pool takes too long to repeat for nothing."""
    digest = hashlib.sha256(
        repr((exclusions, names, args.curate, args.look_alike, args.duplicate, args.drop_classes)).encode()
    )
    digest.update(repr((len(args.ood), args.backbone, [list(classes) for classes in sets])).encode())
    weights = [] if args.backbone in (None, *HUB_REPOSITORIES) else [args.backbone]
    for path in chain(weights, *map(all_photos, sets)):
        status = os.stat(path) if os.path.exists(path) else None
        digest.update(repr((os.path.abspath(path), status and (status.st_size, status.st_mtime_ns))).encode())
    return digest.hexdigest()


def look_at_pool(
    args: argparse.Namespace, pool: Classes, tests: list[Classes], id_names: list[str]
) -> tuple[dict[str, likeness.Look | str], list[float]]:
    """Each photo's look, and the probabilities of the ID and of the OOD classes above which it is a look-alike."""
    test_sets = list(map(all_photos, tests))
    photos.check_photos(path for paths in test_sets for path in paths)
    backbone = load_backbone(args.backbone, args.device, args.precision)
    others = [synonyms(label)[0] for label in curation.class_labels(tests[1:]) if label not in tests[0]]
    ood_names = [name for name in dict.fromkeys(others) if name not in id_names and not WNID.fullmatch(name)]
    groups = [names for names in (id_names, ood_names) if names and args.look_alike != 1]
    limits = [curation.look_alike_limit(len(names)) if args.look_alike is None else args.look_alike for names in groups]
    names, words = id_names + ood_names, None
    if groups:
        taken = {alias for label in curation.class_labels(tests) + names for alias in curation.aliases(label)}
        words = likeness.word_bank(
            backbone, names, taken, [synonyms(label)[0] for label in curation.class_labels([pool])]
        )
    source = FeatureSource(backbone, args.cache, args.cache_gb)
    return likeness.look_at(source, all_photos(pool), test_sets, len(args.ood), groups, words), limits


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    files.prepare_file(args.output, ".txt")
    inputs = [
        args.source,
        args.id,
        *args.ood,
        *args.test,
        args.classnames,
        args.exclude,
        args.classes and Path(args.classes),
    ]
    if any(path and path.resolve() == args.output.resolve() for path in inputs):
        raise InputError(f"--output {args.output} is also an input. Choose another name.")
    audit, record = args.output.with_suffix(".audit.csv"), args.output.with_suffix(".inputs.json")

    tests = [
        datasets.photos_by_class(path) for path in ([args.id, *args.ood, *args.test] if args.curate != "none" else [])
    ]
    id_names = name_classes([label for label in tests[0] if label], args.id, args.classnames) if tests else []
    exclusions = [line for _, line in read_lines(args.exclude)] if args.exclude else []
    wanted = read_class_list(args.classes) if args.classes else None
    pool = read_pool(args.source, wanted, args.per_class, args.output.with_suffix(".photos"), args.allow_missing)

    state = {"format": FORMAT, "inputs": fingerprint(args, exclusions, id_names, [pool, *tests])}
    if all(map(Path.exists, (args.output, audit, record))) and files.read_json(record) == state:
        print(f"{args.output} is up to date.")
        return

    drops = curation.by_exclusion(pool, exclusions) | curation.by_name(pool, tests, id_names)
    if args.curate == "all" and (remaining := curation.without(pool, drops)):
        looks, limits = look_at_pool(args, remaining, tests, id_names)
        drops |= curation.by_looks(remaining, looks, limits, args.duplicate)
        remaining = curation.without(remaining, drops)
        drops |= curation.nearest_classes(remaining, looks, args.drop_classes - (len(pool) - len(remaining)))

    kept = curation.without(pool, drops)
    rows = ([path, label, *drops[path]] for label, paths in pool.items() for path in paths if path in drops)
    record.unlink(missing_ok=True)
    files.write_csv(audit, ["path", "class", "reason", "detail"], rows)
    if not kept:
        raise InputError(f"nothing of --source {args.source} is left; {audit} says why. Use photos of other classes.")
    files.write_lines(args.output, map(os.path.abspath, all_photos(kept)))
    files.write_json(record, state)
    reasons = ", ".join(
        f"{count:,} {reason}" for reason, count in Counter(reason for reason, _ in drops.values()).items()
    )
    print(f"Kept {sum(map(len, kept.values())):,} photos in {args.output}. Dropped: {reasons or 'none'} (see {audit}).")


if __name__ == "__main__":
    cli.run(main)
