"""The figures that the APT paper prints (Miao et al., ICCV 2025, Tables 1 to 5), as FPR95/AUROC. None is ours."""

STANDARD_SETS = ("iNaturalist", "SUN", "Places", "Textures")
AVERAGE, HARD_SET = "average of 4", "ImageNet-1k-OOD"
COLUMNS = (*STANDARD_SETS, AVERAGE, HARD_SET, "ImageNet-20", "ImageNet-10")  # the last two: as OOD for each other

ROWS = {
    "MCM": "31.86/94.17 37.28/92.55 42.94/90.09 58.37/85.83 42.61/90.66 93.90/53.82 5.00/98.71 12.91/98.09",
    "GL-MCM": "15.16/96.71 29.16/93.41 37.07/90.37 58.85/83.11 35.06/90.90 91.35/60.32 10.10/98.04 9.00/98.62",
    "LoCoOp, 1-shot": "23.53/94.89 24.15/94.55 32.84/91.51 50.67/87.01 32.79/91.99 95.79/54.40 16.00/96.59 18.50/95.78",
    "IDLike, 1-shot": "12.07/97.65 40.55/91.07 47.94/88.31 38.34/89.67 34.72/91.67 94.88/54.70 14.36/96.92 16.85/96.27",
    "LSN, 1-shot": "59.28/87.20 40.15/91.47 46.11/88.74 60.34/83.92 51.47/87.84 96.53/53.14 20.26/96.31 21.74/94.95",
    "GalLoP, 1-shot": "19.63/95.21 27.66/92.82 33.49/90.61 45.52/87.44 31.58/91.52 94.67/56.20 12.77/97.52 14.30/96.29",
    "SCT, 1-shot": "19.16/95.70 23.52/94.58 32.81/91.23 48.87/86.66 31.09/92.04 94.06/56.70 13.50/97.03 15.00/96.62",
    "SCT+APT, 1-shot": "13.94/96.89 18.93/95.80 28.04/92.96 50.96/86.49 27.97/93.03 89.12/65.62 7.80/97.95 9.60/98.18",
    "LoCoOp+APT, 1-shot": "13.53/97.09 19.62/95.81 29.08/92.95 49.84/87.24 28.02/93.27 90.54/64.78 - -",
    "IDLike+APT, 1-shot": "10.14/98.22 33.82/92.49 41.54/90.07 38.71/90.02 31.05/92.70 90.13/63.49 - -",
    "SCT+Back, 1-shot": "- - - - 29.02/92.88 93.14/58.65 - -",
    "SCT+Pair, 1-shot": "- - - - 29.57/91.46 90.35/63.10 - -",
    "SCT+OE, 1-shot": "- - - - 36.47/90.17 96.26/55.13 - -",
    "SCT+EnergyOE, 1-shot": "- - - - 40.52/86.21 96.98/54.22 - -",
    "LoCoOp, 16-shot": "17.58/96.30 22.82/95.20 32.21/92.03 45.27/88.86 29.47/93.10 93.86/57.29 8.60/97.92 10.60/98.56",
    "IDLike, 16-shot": "9.71/98.05 38.93/90.54 47.06/88.06 32.82/91.89 32.12/92.14 93.07/57.59 9.43/97.32 10.28/97.96",
    "LSN, 16-shot": "36.17/92.66 34.27/93.53 41.47/90.52 46.43/89.38 39.58/91.53 94.42/54.29 14.93/96.77 15.86/97.54",
    "GalLoP, 16-shot": "13.70/97.10 24.90/94.00 32.50/91.30 38.40/90.40 27.30/93.20 93.03/56.80 7.65/97.86 9.22/98.12",
    "SCT, 16-shot": "13.94/95.86 20.55/95.33 29.86/92.24 41.51/89.06 26.47/93.37 93.43/57.72 6.80/98.21 8.10/98.80",
    "SCT+APT, 16-shot": "9.70/97.79 20.12/95.52 28.54/92.84 45.78/88.43 26.03/93.64 87.64/65.86 2.97/99.27 4.99/98.95",
    "LoCoOp+APT, 16-shot": "13.29/97.05 20.43/95.56 28.65/92.98 46.40/87.98 27.19/93.39 89.11/65.24 - -",
    "IDLike+APT, 16-shot": "8.22/98.46 31.52/93.01 37.57/91.32 33.73/91.22 27.76/93.50 89.24/65.48 - -",
    "SCT+Back, 16-shot": "- - - - 26.08/93.60 92.07/59.41 - -",
    "SCT+Pair, 16-shot": "- - - - 26.39/93.44 89.27/64.52 - -",
}


def published(methods: list[str], sets: list[str]) -> dict[tuple[str, str], dict[str, tuple[float, float]]]:
    """(method, score) -> set -> figures. The paper scores with GL-MCM "by default", and names no exception."""
    sets = [*sets, AVERAGE] if set(STANDARD_SETS) <= set(sets) else sets
    table = {}
    for name, line in ROWS.items():
        method, score = ("zero-shot", name.replace("-", "").lower()) if "MCM" in name else (name, "glmcm")
        cells = {
            ood: cell.split("/") for ood, cell in zip(COLUMNS, line.split(), strict=True) if ood in sets and cell != "-"
        }
        if method in methods and cells:
            table[method, score] = {ood: (float(fpr95), float(auroc)) for ood, (fpr95, auroc) in cells.items()}
    return table
