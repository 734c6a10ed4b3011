"""Text files as people type them and spreadsheets save them: lines, tables, and lists of photos."""

import csv
import os
import re
import unicodedata
from pathlib import Path

from apt_ood.data import openood
from apt_ood.errors import InputError, first_few

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".avif", ".heic", ".heif"),
)
UNLABELLED = ""
MAX_BYTES, MAX_LINE = 10**9, 10_000
PATH_HEADS = re.compile(r".*(file|path|image|img|photo|picture).*|id|name|fname")
CLASS_HEADS = re.compile(r"(class|label|category|species|breed|target)(e?s)?( ?(name|id))?")

Row = tuple[int, list[str]]  # a line's number, and its cells


def is_photo(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def comparable(name: str) -> str:
    """The form in which names are matched: "T-Shirt", "t_shirt" and "t shirt" are one class."""
    return " ".join(re.sub(r"[_-]", " ", unicodedata.normalize("NFC", name)).casefold().split())


def read_lines(file: Path, errors: str = "strict") -> list[tuple[int, str]]:
    """The numbered lines of a UTF-8 file that are not blank. Tabs at either end stay: they are empty cells."""
    if file.stat().st_size > MAX_BYTES:
        raise InputError(f"{file} is too large for a list, at over 1 GB. If it is an archive, unpack it.")
    lines = []
    try:
        with open(file, encoding="utf-8-sig", errors=errors) as text:
            for number, line in enumerate(iter(lambda: text.readline(1000 * MAX_LINE), ""), start=1):
                if "\0" in line:
                    raise UnicodeError
                if len(line := line.strip(" \n\xa0")) > MAX_LINE:
                    raise InputError(f"{file}, line {number} has over {MAX_LINE:,} characters. Give one entry a line.")
                lines += [(number, line)] if line.strip('\t,;" ') else []
    except UnicodeError:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8; if it is an archive, unpack it.") from None
    return lines


def read_entries(file: Path) -> list[str]:
    return [line.strip() for _, line in read_lines(file)]


def read_items(file: Path) -> list[str]:
    """Entries that may also share a line, between commas, semicolons or tabs."""
    return [item for line in read_entries(file) for part in re.split("[,;\t]", line) if (item := part.strip(" \"'"))]


def cells_of(file: Path, number: int, line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        raise InputError(f"{file}, line {number}: a quotation mark is out of place. Keep entries on a line.") from None
    return [cell.strip() for cell in cells]


def split_class_number(line: str) -> tuple[str, str]:
    """OpenOOD's lines end in one. Its -1, for OOD, is none."""
    path, _, number = line.rpartition(" ")
    if not (number.removeprefix("-").isdecimal() and is_photo(path := path.rstrip())):
        return line, ""
    return path, "" if number.startswith("-") else number


def read_rows(file: Path) -> list[Row]:
    """A path may hold commas and semicolons, so they part cells only if some line is more than a path."""
    lines = read_lines(file, errors="surrogateescape")
    numbered = [split_class_number(line) for _, line in lines]
    lines = [(at, path) for (at, _), (path, _) in zip(lines, numbered, strict=True)]
    if lines and all(number for _, number in numbered) and openood.folders_mix_classes(numbered):
        names = openood.classes_of_numbers(file, numbered)
        return [(at, [path, names[number]]) for (at, path), (_, number) in zip(lines, numbered, strict=True)]
    delimiter = "\t"
    if not any("\t" in line for _, line in lines) and not all(is_photo(line.rstrip('"')) for _, line in lines):
        delimiter = max("\t;,", key=lambda each: sum(each in line for _, line in lines))
    return [(number, cells_of(file, number, line, delimiter)) for number, line in lines]


def find_columns(file: Path, rows: list[Row]) -> tuple[list[Row], int, int]:
    """The rows below any header, the column of the paths, and that of the classes or -1."""
    first = next((index for index, (_, cells) in enumerate(rows) if any(map(is_photo, cells))), 0)
    cells = rows[first][1]
    paths = next((column for column, cell in enumerate(cells) if is_photo(cell)), 0)
    heads = [comparable(cell) for cell in rows[first - 1][1]] if first else []
    if len(heads) <= paths or not PATH_HEADS.fullmatch(heads[paths]):
        return rows, paths, paths - 1 if any(cells[:paths]) and not any(cells[paths + 1 :]) else paths + 1
    others = [column for column, head in enumerate(heads) if head not in ("", "id", "index") and column != paths]
    named = [column for column in others if CLASS_HEADS.fullmatch(heads[column])]
    in_words = [column for column in named if not "".join(cells[column : column + 1]).isdigit()]
    if len(candidates := in_words or named or others) > 1:
        raise InputError(f"{file} has the columns {first_few(heads)}. Call just one of them label, for the class.")
    return rows[first:], paths, next(iter(candidates), -1)


def folder_of_photos(file: Path, path: str) -> Path:
    """The list's own, or OpenOOD's; or for bare names, as Kaggle has, the one folder beside it that has the first."""
    if (file.parent / path).exists():
        return file.parent
    if os.path.dirname(path):
        return openood.images_folder(file, path) or file.parent
    holders = [folder for folder in file.parent.iterdir() if os.path.isfile(folder / path)]
    holders = [folder for folder in holders if folder.name == file.stem] or holders
    return holders[0] if len(holders) == 1 else file.parent


def read_list(file: Path) -> dict[str, str]:
    """Path -> class. A row is a path, absolute or from the list's folder, and optionally its class."""
    if not (rows := read_rows(file)):
        return {}
    rows, path_column, class_column = find_columns(file, rows)
    entries = []
    for number, cells in rows:
        row = dict(enumerate(cells))
        path, label = row.get(path_column, ""), row.get(class_column)
        if not is_photo(path):
            raise InputError(f"{file}, line {number}: {path[:60]!r} is not a photo's path, with its ending.")
        if label and re.search("[\udc80-\udcff]", label):
            raise InputError(f"{file}, line {number}: the class {label!r} is not UTF-8 text. Save it as UTF-8.")
        entries.append((number, path, label and " ".join(label.split())))

    folder, given = folder_of_photos(file, entries[0][1]), {label for *_, label in entries if label}
    listed: dict[str, str] = {}
    for number, path, label in entries:
        if "\\" in path or not path.isascii():  # Windows and macOS spell paths in their own ways
            spellings = [path, *(unicodedata.normalize(form, path.replace("\\", "/")) for form in ("NFC", "NFD"))]
            path = next((each for each in spellings if os.path.exists(os.path.join(folder, each))), path)
        parent = os.path.basename(os.path.dirname(path))
        if not label:  # among filled cells, an empty one is a gap, unless its folder is one of their classes
            is_gap = given and parent not in given and (label == "" or file.suffix.lower() == ".csv")
            label = UNLABELLED if is_gap else parent
        if listed.setdefault(os.path.join(folder, os.path.expanduser(path)), label) != label:
            raise InputError(f"{file}, line {number}: {path} is listed under two classes. Keep one.")
    if missing := [path for path in listed if not os.path.isfile(path)]:
        raise InputError(f"{file} lists photos that are not there: {first_few(missing)}. Paths start from its folder.")
    return listed
