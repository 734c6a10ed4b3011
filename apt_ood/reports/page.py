"""report.html: what a user needs to judge a detector, in one file that loads nothing."""

import base64
import io
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.stats import binomtest

from apt_ood import files
from apt_ood.data import photos
from apt_ood.reports import plots
from apt_ood.scoring.predictor import Prediction

MOST_PICTURES, MOST_MATRIX_CLASSES, THUMBNAIL = 36, 40, 128
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em; color: #222 }
table { border-collapse: collapse; margin: .6em 0 } .wide { overflow-x: auto } small { color: #666 }
td, th { border: 1px solid #ddd; padding: .25em .6em; text-align: left } img { max-width: 100% }
.pairs { display: flex; flex-wrap: wrap; gap: 1em } figure { margin: 0; width: 260px; overflow-wrap: anywhere }
figure img { margin-right: 2px }"""


@dataclass
class Verdict:
    set: str  # "test"; "left out" for a training photo judged as if it were new; or an unknown set's name
    label: str | None  # None for an unknown photo
    result: Prediction

    @property
    def is_right(self) -> bool:
        return self.result.prediction == self.label


def share(outcomes: Sequence[bool | None]) -> str:
    """With Wilson's 95% interval."""
    if not outcomes:
        return "no photos"
    count = sum(map(bool, outcomes))
    low, high = binomtest(count, len(outcomes)).proportion_ci(method="wilson")
    return f"{count} of {len(outcomes)}: {count / len(outcomes):.0%} ({low:.0%} to {high:.0%})"


def summary(verdicts: Sequence[Verdict]) -> dict[str, str]:
    known = [each for each in verdicts if each.label is not None]
    lines = {"Known photos in the right class": share([each.is_right for each in known])}
    lines["Known photos accepted"] = share([each.result.known for each in known])
    for name in dict.fromkeys(each.set for each in verdicts if each.label is None):
        unknown = [each for each in verdicts if each.label is None and each.set == name]
        lines[f"Unknown photos rejected, {name}"] = share([not each.result.known for each in unknown])
    return lines


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head = "".join(f"<th>{escape(cell)}</th>" for cell in header)
    body = "".join("<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in row) + "</tr>" for row in rows)
    return f'<div class="wide"><table><tr>{head}</tr>{body}</table></div>'


def confusion(known: Sequence[Verdict], classes: Sequence[str]) -> str:
    counts = Counter((each.label, each.result.prediction) for each in known)
    if len(classes) > MOST_MATRIX_CLASSES:
        wrong = [
            (str(label), str(guess), str(count)) for (label, guess), count in counts.most_common() if label != guess
        ]
        return table(["True class", "Taken for", "Photos"], wrong[:MOST_MATRIX_CLASSES])
    numbered = list(enumerate(classes, start=1))
    rows = (
        [f"{number}. {label}", *(str(counts[label, guess] or "") for guess in classes)] for number, label in numbered
    )
    return table(["True class, and the number of the predicted one", *(str(number) for number, _ in numbered)], rows)


def image(data: bytes, kind: str, description: str) -> str:
    return f'<img alt="{escape(description)}" src="data:image/{kind};base64,{base64.b64encode(data).decode()}">'


def thumbnail(path: str) -> str:
    """The square that the detector sees."""
    view = photos.make_view(photos.read(path), b"", photos.CENTRE, THUMBNAIL)
    Image.fromarray(view).save(buffer := io.BytesIO(), "JPEG", quality=85)
    return image(buffer.getvalue(), "jpeg", path)


def pairs(title: str, verdicts: Sequence[Verdict], class_of: Mapping[str, str]) -> str:
    figures = []
    for each in verdicts[:MOST_PICTURES]:
        result, nearest = each.result, each.result.nearest or ""
        verdict = result.prediction if result.known or each.label not in (None, result.prediction) else "unknown"
        caption = f"<b>{escape(each.label or each.set)}</b>, called <b>{escape(str(verdict))}</b>"
        names = ", beside ".join("/".join(Path(path).parts[-2:]) for path in (result.path, nearest))
        pictures = thumbnail(result.path) + (thumbnail(nearest) if nearest in class_of else "")
        figures.append(
            f"<figure>{pictures}<figcaption>{caption}<br><small>{escape(names)}</small></figcaption></figure>"
        )
    count = (
        f"the worst {MOST_PICTURES} of {len(verdicts)}" if len(verdicts) > MOST_PICTURES else len(verdicts) or "none"
    )
    return f'<h3>{title}: {count}</h3><div class="pairs">{"".join(figures)}</div>'


def write_page(
    path: Path,
    figures: Mapping[str, str],  # the summary, as it is printed
    notes: Sequence[str],
    verdicts: Sequence[Verdict],
    suspects: Sequence[Verdict],  # training photos that, left out, go to another class
    class_of: Mapping[str, str],  # each training photo's
    threshold: float,
    accept: float,
    look_alike_ranks: np.ndarray,
    comparison: Sequence[Sequence[str]],
) -> None:
    by_score = sorted(verdicts, key=lambda each: each.result.score or 0)
    known, unknown = (
        [each for each in by_score if each.label is not None],
        [each for each in by_score if each.label is None],
    )
    scores = {"id": np.array([each.result.score for each in known])}
    for name in dict.fromkeys(each.set for each in verdicts if each.label is None):
        scores[name] = np.array([each.result.score for each in unknown if each.set == name])
    ranks = {name: np.searchsorted(scores["id"], each) / len(known) for name, each in scores.items() if name != "id"}
    ranks |= {"look-alikes, estimated": look_alike_ranks} if len(look_alike_ranks) else {}

    trained, rows = Counter(class_of.values()), []
    for label, count in trained.items():
        own = [each for each in known if each.label == label]
        rows.append(
            [label, str(count), share([each.is_right for each in own]), share([each.result.known for each in own])]
        )
    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>Detector report</title><style>{STYLE}</style>',
        "<h1>Detector report</h1>",
        table(["", "With 95% intervals"], figures.items()),
        *(f"<p>{escape(note)}</p>" for note in notes),
        *(["<h2>Beside the earlier detector</h2>", table(comparison[0], comparison[1:])] if comparison else []),
        "<h2>The threshold</h2><p>A higher --accept keeps more known photos, and rejects fewer unknown ones.</p>",
        image(plots.threshold_and_trade_off(scores, threshold, accept, ranks), "png", "Scores and the trade-off"),
        "<h2>By class</h2>",
        table(["Class", "Training photos", "In the right class", "Accepted"], rows),
        confusion(known, list(trained)),
        "<h2>Mistakes</h2><p>Each photo is on the left, and its nearest training photo on the right.</p>",
        pairs("In the wrong class", [each for each in reversed(known) if not each.is_right], class_of),
        pairs("Known, but rejected", [each for each in known if each.is_right and not each.result.known], class_of),
        pairs("Unknown, but accepted", [each for each in reversed(unknown) if each.result.known], class_of)
        if unknown
        else "",
        pairs("Training photos that may be mislabelled", suspects, class_of),
    ]
    files.write_bytes(path, "\n".join(parts).encode(errors="replace"))
