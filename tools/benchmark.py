"""Time each stage beside a plain baseline on stock clip, with peak memory and the share of the matrix rate.

    bash run_all.sh benchmark
    bash run_all.sh benchmark --classes 1000 --baseline-classes 1000 --photos 5000       on a large GPU
    bash run_all.sh benchmark --random-weights                                            downloads nothing

It first checks the device and precision against float32 on the CPU. OpenVINO and ONNX Runtime join in on a CPU, where
they are installed. Every measurement has a process of its own, and leaves out start-up. Run nothing else meanwhile.
"""

import argparse
import multiprocessing
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from apt_ood import cli
from apt_ood.errors import InputError
from apt_ood.reports import tables

RUNTIMES = {"openvino": "OpenVINO", "onnxruntime": "ONNX Runtime"}
LEAST_COSINE = 0.98


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = cli.new_parser(__doc__)
    add = parser.add_argument
    add("--classes", type=cli.positive_int, nargs="+", default=[100, 1000], help="(default: 100 1000)")
    add("--baseline-classes", type=cli.natural_int, default=250, help="most that the baseline trains: 30 MB a class")
    add("--class-chunk", type=cli.positive_int, help="as in train_apt.py")
    add("--photos", type=cli.positive_int, default=100, help="photos scored, at the largest --classes")
    add("--repeats", type=cli.positive_int, default=3, help="timings after a warm-up, of which the median counts")
    add("--random-weights", action="store_true", help="of ViT-B/16's shape, in place of --backbone")
    cli.add_model_flags(parser, with_cache=False, with_second=False)
    return parser.parse_args(argv)


def _in_child(workload: str, args: argparse.Namespace, folder: Path, **options: Any) -> Any:
    from tools import baselines, workloads  # only in the child, whose peak memory would otherwise start at the parent's

    if workload == "agreement":
        if args.random_weights:
            baselines.save_random_clip(Path(args.backbone))
        return baselines.agreement(args)
    return workloads.measure(
        getattr(workloads, workload, None) or getattr(baselines, workload), args, folder, **options
    )


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    rows = [["Work", "Seconds", "Peak GB", "Of matrix GFLOP/s", "Baseline seconds", "Peak GB", "Ratio"]]
    with tempfile.TemporaryDirectory() as folder:

        def measure(workload: str, **options: Any) -> Any:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                return process.submit(_in_child, workload, args, Path(folder), **options).result()

        def add_row(title: str, ours: dict[str, Any], stock: dict[str, Any] | None = None) -> None:
            rate = ours["rate"]
            share = f"{ours['flops'] / ours['seconds'] / rate:.0%} of {rate / 1e9:,.0f}" if rate else ""
            row = [title, f"{ours['seconds']:.3f}", f"{ours['gb']:.1f}", share, "", "", ""]
            if stock:
                row[4:] = f"{stock['seconds']:.2f}", f"{stock['gb']:.1f}", f"{stock['seconds'] / ours['seconds']:.1f}x"
            rows.append(row)
            print(f"{title}: {row[1]} s", file=sys.stderr)

        if args.random_weights:
            args.backbone, args.activation = f"{folder}/random.safetensors", "quickgelu"
        cosines = measure("agreement")
        print("Cosines to float32 on the CPU:", ", ".join(f"{name} {value:.4f}" for name, value in cosines.items()))
        if not all(value >= LEAST_COSINE for value in cosines.values()):
            raise InputError(f"a cosine is below {LEAST_COSINE}. Use --precision float32, and report the line above.")
        encoder = measure("image_encoder")
        print(encoder["about"], flush=True)
        add_row("Image encoder, 32 photos", encoder, measure("stock_image_encoder"))
        judging = measure("judging")
        add_row("Judging 32 JPEG files", judging)
        for name, title in RUNTIMES.items():
            if encoder["about"].startswith("CPU") and find_spec(name) and find_spec("onnxscript"):
                add_row(f"The same, beside {title}'s bare encoder", judging, measure("runtime", name=name))
        for classes in args.classes:
            stock = measure("stock_step", classes=classes) if classes <= args.baseline_classes else None
            add_row(f"LoCoOp step, {classes} classes, new views", measure("step", classes=classes), stock)
            add_row(f"LoCoOp step, {classes} classes, cached", measure("step", classes=classes, cached=True), stock)
        most = max(args.classes)
        add_row(f"SCT+APT step, {most} classes, new views", measure("step", classes=most, apt=True))
        add_row(f"SCT+APT step, {most} classes, cached", measure("step", classes=most, apt=True, cached=True))
        title = f"Scoring {args.photos} photos, {most} classes"
        add_row(title, measure("scoring", classes=most), measure("stock_scoring", classes=most))
        add_row(f"{title}, one finished run", measure("scoring", classes=most, runs=1))
        add_row(f"{title}, ten finished runs", measure("scoring", classes=most, runs=10))
        add_row("Virtual outliers", measure("virtual_outliers", direct=True), measure("virtual_outliers", direct=False))
    print(tables.align(rows))


if __name__ == "__main__":
    cli.run(main)
