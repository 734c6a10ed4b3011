"""The experiments, as data: which runs each table and figure of the paper needs."""

from dataclasses import dataclass
from typing import Any

VARIANTS: dict[str, dict[str, Any]] = {  # a table's row -> its flags of train_apt.py; `aux` is filled in if True
    "CoOp": {"method": "coop"},
    "LoCoOp": {"method": "locoop"},
    "LoCoOp+APT": {"method": "locoop", "aux": True},
    "IDLike": {"method": "idlike"},
    "IDLike+APT": {"method": "idlike", "aux": True},
    "GalLoP": {"method": "gallop"},
    "GalLoP+APT": {"method": "gallop", "aux": True},
    "LSN": {"method": "lsn"},
    "LSN+APT": {"method": "lsn", "aux": True},
    "SCT": {"method": "sct"},
    "SCT+APT": {"method": "sct", "aux": True},
    "SCT+Back": {"method": "sct", "aux": True, "beta": 0.0},
    "SCT+Pair": {"method": "sct", "aux": True, "alpha": 0.0},
    "SCT+Fore": {"method": "sct", "aux": True, "aux_loss": "foreground"},
    "SCT+OE": {"method": "sct", "aux": True, "aux_loss": "oe"},
    "SCT+EnergyOE": {"method": "sct", "aux": True, "aux_loss": "energy"},
}


@dataclass(frozen=True)
class Preset:
    about: str
    methods: tuple[str, ...]
    shots: tuple[int, ...] = (1,)
    tasks: tuple[str, ...] = ("standard+hard",)  # under --data; see data_root.py
    sweep: str = ""  # a flag of train_apt.py, and its values
    values: tuple[float | str, ...] = ()


COMPARED = ("LoCoOp", "IDLike", "LSN", "GalLoP", "SCT", "SCT+APT")
PRESETS = {
    "apt": Preset("SCT with and without APT", ("SCT", "SCT+APT")),
    "main": Preset("LoCoOp and SCT, with and without APT", ("LoCoOp", "LoCoOp+APT", "SCT", "SCT+APT")),
    "baselines": Preset(
        "methods that need no auxiliary photos", ("CoOp", "LoCoOp", "GalLoP", "SCT"), tasks=("standard",)
    ),
    "openood": Preset("OpenOOD 1.5's near and far sets", ("LoCoOp", "SCT"), (16,), ("openood",)),
    "table1": Preset("hard OOD", COMPARED, (1, 16), ("imagenet10", "imagenet20", "hard")),
    "table2": Preset("standard OOD", COMPARED, (1, 16), ("standard",)),
    "table3": Preset("APT as a plug-in", ("LoCoOp", "LoCoOp+APT", "IDLike", "IDLike+APT", "SCT", "SCT+APT"), (1, 16)),
    "table4": Preset("the two terms of Eq. 8", ("SCT", "SCT+Back", "SCT+Pair", "SCT+APT"), (1, 16)),
    "table5": Preset("outlier exposure", ("SCT", "SCT+OE", "SCT+EnergyOE", "SCT+APT")),
    "fig4a": Preset("foreground without pairs", ("SCT", "SCT+Fore", "SCT+APT"), tasks=("standard",)),
    "fig4b": Preset(
        "auxiliary photos a step", ("LoCoOp+APT", "SCT+APT"), sweep="aux-batch-size", values=(0, 16, 32, 64, 128, 256)
    ),
    "fig5": Preset("share of foreground (5a, 5b)", ("SCT+APT",), sweep="epsilon", values=(0, 0.2, 0.4, 0.6, 0.8, 1)),
    "fig5c": Preset("background weight", ("SCT+APT",), sweep="alpha", values=(0.2, 0.4, 0.6, 0.8, 1)),
    "fig5d": Preset("pair weight", ("SCT+APT",), sweep="beta", values=(0.1, 0.2, 0.3, 0.4, 0.5)),
}
