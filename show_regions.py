"""Draw ALK's foreground beside the ranking method's, as in Figs. 2 and 6 of the paper. Foreground stays bright.

    python show_regions.py output/run shoe.jpg hat.jpg --output regions.png

The ranking method needs a label: it gets the photo's folder if that is a class of the run, else the predicted class.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import cli


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = cli.new_parser(__doc__)
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="the --output folder of train_apt.py")
    add("photos", type=Path, nargs="+", metavar="PHOTO_OR_DIR", help="photos, or folders of them")
    add("--output", type=Path, required=True, metavar="FILE.png", help="the picture")
    add("--most", type=cli.positive_int, default=8, help="photos drawn, evenly spaced, if there are more")
    add("--epsilon", type=cli.fraction, help="share of foreground (default: the run's)")
    cli.add_model_flags(parser)
    return parser.parse_args(argv)


if __name__ == "__main__":
    cli.before_imports(parse_args)

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

import datasets
import files
import losses
import photos
import plots
from class_names import match_classes
from predictor import Prediction, Predictor


def pixels_and_cosines(predictor: Predictor, paths: Sequence[str]) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Each photo as CLIP sees it, and its cosines [1 + regions, classes]."""
    for batch in predictor.source.centre_views(paths, "regions"):
        for path, cosines in zip(batch.paths, predictor.detector.class_cosines(batch.complete()).cpu(), strict=True):
            image = photos.decode(Path(path).read_bytes())
            yield photos.make_view(image, b"", photos.CENTRE, predictor.source.encoder.resolution), cosines


def draw_evidence(predictor: Predictor, results: Sequence[Prediction], folder: Path) -> None:
    """For predict.py: each region's largest class probability, whose maximum is the local term of Eq. 4."""
    views = pixels_and_cosines(predictor, [result.path for result in results])
    for number, (result, (pixels, cosines)) in enumerate(zip(results, views, strict=True), start=1):
        evidence = cosines[1:].softmax(dim=1).amax(dim=1).numpy()
        evidence = (evidence - evidence.min()) / max(np.ptp(evidence), 1e-12)
        title = f"unknown (nearest: {result.prediction})" if result.known is False else str(result.prediction)
        plots.regions([(pixels, {title: evidence})], folder / f"{number:04}-{Path(result.path).stem[:50]}-regions.png")


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    files.prepare_file(args.output, ".png")
    paths = [photo for path in args.photos for photo in datasets.find_photos(path)]
    if args.output.resolve() in {Path(path).resolve() for path in paths}:
        raise cli.InputError(f"--output {args.output} is one of the photos. Choose another name.")
    count = min(args.most, len(paths))
    paths = [paths[index * len(paths) // count] for index in range(count)]
    predictor = Predictor(args.run, None, args.backbone, args.device, args.precision, args.cache, args.cache_gb)
    run, columns = predictor.run, []
    for path, (pixels, cosines) in zip(paths, pixels_and_cosines(predictor, paths), strict=True):
        logits, folder = predictor.detector.logit_scale * cosines[None], Path(path).parent.name
        label = match_classes([folder], run.labels, run.class_names).get(folder, int(cosines[0].argmax()))
        foreground, _ = losses.alk(
            logits[:, 0], logits[:, 1:], run.flags["epsilon"] if args.epsilon is None else args.epsilon
        )
        ranked = ~losses.ranked_background(logits[:, 1:], torch.tensor([label]), run.flags["top_k"])[0].numpy()
        alk = np.isin(np.arange(len(ranked)), foreground[0].numpy())
        columns.append((pixels, {"photo": np.ones_like(alk), "ALK": alk, f"ranking: {run.class_names[label]}": ranked}))
    plots.regions(columns, args.output)
    print(f"Wrote {args.output}.")


if __name__ == "__main__":
    cli.run(main)
