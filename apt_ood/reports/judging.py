"""How good a calibrated detector is on a user's photos: its verdicts, their summary and report.html."""

import os
from pathlib import Path

import numpy as np
from torch import Tensor

from apt_ood import files
from apt_ood.data import photos
from apt_ood.data.folders import Classes, all_photos
from apt_ood.reports import page, tables
from apt_ood.reports.page import Verdict
from apt_ood.scoring import fitting
from apt_ood.scoring.open_set import look_alike_ranks
from apt_ood.scoring.predictor import VERDICT_COLUMNS, Prediction, Predictor, as_row, brief

ESTIMATE_NOTE = (
    "The estimate treats each of your classes in turn as unknown. It is rough, as your unknowns may be more or less "
    "alike than your classes are: give some as --unknown to measure it."
)
STAND_IN_NOTE = "Classes with no test photo are judged on their training photos, each left out of the fit."
APPROXIMATE_NOTE = "There are too few photos to hold out, so the threshold comes from cross-fitting and is approximate."


def judge(predictor: Predictor, test: Classes, unknown: Classes) -> list[Verdict]:
    names = dict(zip(predictor.run.labels, predictor.scorer.display_names, strict=True))
    truth: list[tuple[str, str | None]] = [("test", names.get(label, label)) for label in test for _ in test[label]]
    truth += [(name, None) for name in unknown for _ in unknown[name]]
    results = map(brief, predictor.stream(all_photos(test) + all_photos(unknown)))
    return [Verdict(*each, result) for each, result in zip(truth, results, strict=True)]


def left_out(predictor: Predictor, paths: list[str], labels: Tensor) -> list[Verdict]:
    """Training photos as if each were new, beside the nearest of the others."""
    names, embeddings, verdicts = predictor.scorer.display_names, predictor.train_embeddings, []
    assert embeddings is not None and predictor.threshold is not None
    columns = (predictor.run.left_out[name].tolist() for name in ("rows", "scores", "predictions"))
    for row, score, best in zip(*columns, strict=True):
        nearest = paths[(embeddings @ embeddings[row]).topk(2).indices[1]]
        result = Prediction(paths[row], names[best], score, score >= predictor.threshold, nearest=nearest)
        verdicts.append(Verdict("left out", names[labels[row]], result))
    return verdicts


def compare(before: Predictor, now: Predictor, test: Classes, unknown: Classes) -> list[list[str]]:
    """On the test photos that the earlier detector was not trained on."""
    seen = set(before.run.train_digests)
    test = {label: [path for path in paths if photos.file_digest(path) not in seen] for label, paths in test.items()}
    old, new = (page.summary(judge(each, test, unknown)) for each in (before, now))
    return [
        ["On the same photos", f"Before (earlier/{before.folder.name})", "Now"],
        *([name, old[name], new[name]] for name in new),
    ]


def write_judgement(
    output: Path,
    predictor: Predictor,
    before: Predictor | None,
    parts: dict[str, Classes],
    aux: Classes,
    unknown: Classes,
) -> None:
    """`parts` are the train, calibration and test photos."""
    calibrated = predictor.stored_thresholds()[predictor.score]
    threshold, accept = calibrated["threshold"], calibrated["accept"]
    paths = [os.path.abspath(path) for path in all_photos(parts["train"])]
    labels, names, source = predictor.run.train_labels, predictor.scorer.display_names, predictor.source
    trained_on, verdicts = left_out(predictor, paths, labels), judge(predictor, parts["test"], unknown)
    tested = {each.label for each in verdicts}
    stand_ins = [each for each in trained_on if each.label not in tested]
    verdicts += stand_ins

    unknowns = fitting.examples_of_unknowns(source, all_photos(aux), set())
    x, words = source.descriptors(paths), predictor.scorer.open_set[predictor.score].words
    ranks = look_alike_ranks(x, labels.to(source.backbone.device), words.names, words.general, unknowns)
    figures = {"Photos": ", ".join(f"{name} {len(all_photos(part))}" for name, part in parts.items())}
    figures |= page.summary(verdicts)
    estimate = f"about {np.mean(ranks <= 1 - accept):.0%}" if len(ranks) else "needs three classes of two photos"
    figures["Look-alike unknowns rejected, estimated"] = estimate
    notes = [ESTIMATE_NOTE, *[STAND_IN_NOTE] * bool(stand_ins), *[APPROXIMATE_NOTE] * calibrated["approximate"]]
    comparison = compare(before, predictor, parts["test"], unknown) if before else []

    rows = ([*as_row(each.result), each.set, each.label or ""] for each in verdicts)
    files.write_csv(output / "verdicts.csv", [*VERDICT_COLUMNS, "set", "label"], rows)
    suspects = sorted((each for each in trained_on if not each.is_right), key=lambda each: -(each.result.score or 0))
    class_of = {path: names[label] for path, label in zip(paths, labels, strict=True)}
    file = output / "report.html"
    page.write_page(file, figures, notes, verdicts, suspects, class_of, threshold, accept, ranks, comparison)
    print(tables.align(list(figures.items())), *notes[1:], *[tables.align(comparison)] * bool(comparison), sep="\n")
