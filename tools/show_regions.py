"""Draw ALK's foreground beside the ranking method's, as in Figs. 2 and 6 of the paper. Foreground stays bright.

    bash run_all.sh fig6 output/run shoe.jpg hat.jpg --output regions.png

The ranking method needs a label: it gets the photo's folder if that is a class of the run, else the predicted class.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from apt_ood import cli


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = cli.new_parser(__doc__)
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="the --output folder of train_apt.py")
    add("photos", type=Path, nargs="+", metavar="PHOTO_OR_DIR", help="photos, or folders of them")
    add("--output", type=cli.file_ending(".png"), required=True, metavar="FILE.png", help="the picture")
    add("--most", type=cli.positive_int, default=8, help="photos drawn, evenly spaced, if there are more")
    add("--epsilon", type=cli.fraction, help="share of foreground (default: the run's)")
    cli.add_model_flags(parser, with_second=False)
    return parser.parse_args(argv)


if __name__ == "__main__":
    cli.before_imports(parse_args)


import numpy as np
import torch

import losses
from apt_ood import files
from apt_ood.data import folders
from apt_ood.data.class_names import match_classes
from apt_ood.reports import plots
from apt_ood.reports.regions import pixels_and_cosines
from apt_ood.scoring.predictor import Predictor


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    paths = [photo for path in args.photos for photo in folders.find_photos(path)]
    files.prepare([args.output], [*args.photos, *paths], args.cache)
    count = min(args.most, len(paths))
    paths = [paths[index * len(paths) // count] for index in range(count)]
    predictor = Predictor(args.run, "glmcm", **cli.model_options(args))
    run, columns = predictor.run, []
    epsilon = run.flags["epsilon"] if args.epsilon is None else args.epsilon
    for path, (pixels, cosines) in zip(paths, pixels_and_cosines(predictor, paths), strict=True):
        logits, folder = predictor.scorer.prompt.scale * cosines[None], Path(path).parent.name
        label = match_classes([folder], run.labels, run.class_names).get(folder, int(cosines[0].argmax()))
        foreground, _ = losses.alk(logits[:, 0], logits[:, 1:], epsilon)
        ranked = ~losses.ranked_background(logits[:, 1:], torch.tensor([label]), run.flags["top_k"])[0].numpy()
        alk = np.isin(np.arange(len(ranked)), foreground[0].numpy())
        columns.append((pixels, {"photo": np.ones_like(alk), "ALK": alk, f"ranking: {run.class_names[label]}": ranked}))
    plots.regions(columns, args.output)
    print(f"Wrote {args.output}.")


if __name__ == "__main__":
    cli.run(main)
