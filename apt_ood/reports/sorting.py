"""Copy judged photos into class folders, and the unknown ones into named groups of similar photos."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from itertools import count
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from apt_ood import files
from apt_ood.data.lists import comparable
from apt_ood.errors import printable
from apt_ood.scoring.gaussians import class_means
from apt_ood.scoring.predictor import Prediction, Predictor
from apt_ood.scoring.vocabulary import presentable_nouns, word_features

MOST_CLUSTERED = 3000  # the rest join the nearest group: clustering takes memory for every pair
LOOSENESS = 0.5  # photos group up to this far from the distance within the known classes towards that between them
ONE_SHOT_TIGHTNESS = 0.5  # the first of those distances over the second, where no class has two photos


def group_radius(embeddings: Tensor, labels: Tensor) -> float:
    """The known classes show how alike photos of one kind are."""
    step = 1 + len(labels) // MOST_CLUSTERED
    distances, same = 1 - embeddings[::step] @ embeddings[::step].T, labels[::step, None] == labels[::step]
    between = float(distances[~same].mean())
    within = distances[same.fill_diagonal_(False)]
    inner = float(within.mean()) if len(within) else ONE_SHOT_TIGHTNESS * between
    return inner + LOOSENESS * (between - inner)


def group(embeddings: Tensor, radius: float) -> Tensor:
    """A group's number for each photo."""
    from sklearn.cluster import AgglomerativeClustering  # slow to import

    sample = embeddings[:: 1 + len(embeddings) // MOST_CLUSTERED]
    if len(sample) < 2:
        return torch.zeros(len(embeddings), dtype=torch.long)
    clustering = AgglomerativeClustering(None, metric="cosine", linkage="average", distance_threshold=radius)
    groups = torch.from_numpy(clustering.fit_predict(sample.numpy())).long()
    if len(sample) == len(embeddings):
        return groups
    return (embeddings @ F.normalize(class_means(sample, groups), dim=1).T).argmax(dim=1)


def unknown_names(predictor: Predictor, embeddings: Tensor) -> list[str]:
    """Each photo's group, by the best noun that is no known class's name. Larger groups choose first."""
    run, backbone = predictor.run, predictor.source.backbone
    assert predictor.train_embeddings is not None
    groups = group(embeddings, group_radius(predictor.train_embeddings.cpu(), run.train_labels))
    words, everyday, known = (
        run.negative_words["words"].split("\n"),
        presentable_nouns(),
        set(map(comparable, run.class_names)),
    )
    features = word_features(backbone, tuple(words), run.negative_words["template"]).cpu()
    is_free = torch.tensor([word in everyday and comparable(word) not in known for word in words])
    setting = predictor.train_embeddings.mean(dim=0).cpu() / 2  # what all the photos share names no group
    names: dict[int, str] = {}
    for number, _ in Counter(groups.tolist()).most_common():
        fits = features @ (embeddings[groups == number].mean(dim=0) - setting)[: features.shape[1]]
        best = [words[index] for index in fits.masked_fill(~is_free, -1).topk(3).indices]
        options = [best[0], ", ".join(best[:2]), ", ".join(best), f"{best[0]} {number}"]
        names[number] = next(name for name in options if name not in names.values())
    return [names[number] for number in groups.tolist()]


def folder_names(names: Sequence[str]) -> dict[str, str]:
    """A name stays one folder, apart from the others and from "unknown" on any file system."""
    safe: dict[str, str] = {}
    taken = {"unknown"}
    for name in dict.fromkeys(names):
        folder = re.sub(r'[<>:"/\\|?*]', "_", printable(name))[:60].strip(" .") or "_"
        while folder.casefold() in taken:
            folder += "_"
        safe[name] = folder
        taken.add(folder.casefold())
    return safe


def copy_into(folder: Path, path: Path) -> None:
    """Under its own name if that is free or holds the same bytes, else with a number."""
    data = path.read_bytes()
    for number in count(1):
        target = folder / (f"{path.stem} ({number}){path.suffix}" if number > 1 else path.name)
        if not os.path.lexists(target):
            files.write_bytes(target, data)
            os.utime(target, ns=(path.stat().st_atime_ns, path.stat().st_mtime_ns))
        if target.is_file() and target.read_bytes() == data:
            return


def sort_photos(predictor: Predictor, results: Sequence[Prediction], folder: Path) -> Counter[str]:
    """Returns how many photos each subfolder got."""
    classes = folder_names(predictor.scorer.display_names)
    places = {result.path: classes[str(result.prediction)] for result in results if result.known}
    unknown = [result for result in results if result.known is False]
    places |= {result.path: "unknown" for result in unknown}
    if unknown and predictor.run.train_embeddings:  # a run of 0.1 has nothing to group by
        names = unknown_names(predictor, torch.stack([torch.as_tensor(result.embedding) for result in unknown]))
        groups = folder_names(names)
        places |= {result.path: f"unknown/{groups[name]}" for result, name in zip(unknown, names, strict=True)}
    for path, place in places.items():
        copy_into(folder / place, Path(path))
    return Counter(places.values())
