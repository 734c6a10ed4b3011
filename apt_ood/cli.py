"""What the command lines share: flag types, common flags, start and exit. Imports nothing slow."""

import argparse
import gc
import math
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from apt_ood.errors import InputError

DEFAULT_BACKBONE = "ViT-B/16"
DEFAULT_ACCEPT = 0.95
PRECISIONS = ("float32", "float16", "bfloat16", "int8")
ACTIVATIONS = ("quickgelu", "gelu")
BACKBONE_HELP = "ViT-B/16, ViT-B/32, ViT-L/14, RN50, hf-hub:OWNER/NAME or a weights file"
ACTIVATION_HELP = "of a weights file that does not tell: OpenAI's CLIPs use quickgelu, and most others gelu"
MODEL_FLAGS = ("backbone", "activation", "second_encoder", "device", "precision", "cache", "cache_gb")
in_command = False  # and not in a host program, which wants no progress bars


def before_imports(parse_args: Callable[[], object]) -> None:
    """Answer --help and typos at once. Then spare the slow imports the garbage collector, until run()."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # there is nothing to tidy yet, so Ctrl-C needs no traceback
    gc.disable()
    parse_args()


def run(main: Callable[[], object]) -> None:
    global in_command
    in_command = True
    gc.freeze()  # searching torch's modules for garbage, at the start and the exit, takes 2 s
    gc.enable()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    warnings.filterwarnings("ignore", module="PIL")  # photos.py has its own size limit, and needs no sound EXIF
    try:
        if signal.getsignal(signal.SIGINT) is signal.SIG_DFL:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        main()
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _bounded(kind: type, low: float, high: float, expected: str) -> Callable[[str], float]:
    def number(text: str) -> float:
        value = kind(text)
        if not (low <= value <= high and math.isfinite(value)):
            raise argparse.ArgumentTypeError(f"{text} is not {expected}")
        return value

    return number


positive_int = _bounded(int, 1, 2**31, "a whole number from 1 up")
natural_int = _bounded(int, 0, 2**31, "a whole number from 0 up")
positive_float = _bounded(float, sys.float_info.min, math.inf, "a number above 0")
weight = _bounded(float, 0, math.inf, "a number from 0 up")
fraction = _bounded(float, 0, 1, "a number from 0 to 1")


def file_ending(suffix: str) -> Callable[[str], Path]:
    def file(text: str) -> Path:
        if Path(text).suffix.lower() != suffix:
            raise argparse.ArgumentTypeError(f"{text} is not a file name that ends in {suffix}")
        return Path(text)

    return file


class _HelpWithDefaults(argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str | None:
        shown = type(action.default) in (int, float, str) and action.default not in ("", argparse.SUPPRESS)
        return f"{action.help} (default: %(default)s)" if shown else action.help


def new_parser(docstring: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=docstring, formatter_class=_HelpWithDefaults, allow_abbrev=False)


def parse_with_train_flags(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse up to "--", and keep the rest as `train_flags` for train_apt.py."""
    argv = list(sys.argv[1:] if argv is None else argv)
    cut = argv.index("--") if "--" in argv else len(argv)
    args = parser.parse_args(argv[:cut])
    args.train_flags = argv[cut + 1 :]
    for flag in (flag.partition("=")[0] for flag in args.train_flags):
        if flag.startswith("--") and {flag[2:], f"{flag[2:]}s"} & {"train", *vars(args)}:
            parser.error(f"{flag} cannot come after --, as this command sets it for each run")
    return args


def add_model_flags(parser: argparse.ArgumentParser, with_cache: bool = True, with_second: bool = True) -> None:
    add = parser.add_argument_group("model and machine").add_argument
    add("--backbone", help=f"{BACKBONE_HELP} (default: the run's, else {DEFAULT_BACKBONE})")
    add("--activation", choices=ACTIVATIONS, help=ACTIVATION_HELP)
    if with_second:
        add("--second-encoder", help="siglip2, its folder, or none (default: the run's; siglip2 beside a named CLIP)")
    add("--device", help="cpu, cuda or cuda:N (default: cuda where present)")
    add("--precision", choices=PRECISIONS, help="of the encoders (default: the run's, else the fastest that is safe)")
    if with_cache:
        add("--cache", type=Path, metavar="DIR", help="keep image features here, for every later run and scoring")
        add("--cache-gb", type=weight, default=20.0, help="size at which the cache stops growing")


def model_options(args: argparse.Namespace) -> dict[str, Any]:
    """The flags above, as the `**model` of a stage and the arguments of open_features()."""
    return {name: getattr(args, name) for name in MODEL_FLAGS if name in args}
