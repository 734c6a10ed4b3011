"""FPR95, AUROC and AUPR in percent. ID is the positive class, as in MCM, LoCoOp and APT, but for the last."""

import numpy as np
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve


def _truth_and_scores(id_scores: np.ndarray, ood_scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scores = np.concatenate([id_scores, ood_scores], dtype=np.float64)
    return np.arange(len(scores)) < len(id_scores), scores


def roc(id_scores: np.ndarray, ood_scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The shares of OOD and of ID photos that are accepted, at each threshold."""
    false_positives, true_positives, _ = roc_curve(*_truth_and_scores(id_scores, ood_scores), drop_intermediate=False)
    return false_positives, true_positives


def threshold95(id_scores: np.ndarray) -> float:
    """The highest threshold that accepts at least 95% of the ID scores."""
    return np.sort(id_scores)[len(id_scores) // 20]


def ood_metrics(id_scores: np.ndarray, ood_scores: np.ndarray) -> dict[str, float]:
    truth, scores = _truth_and_scores(id_scores, ood_scores)
    return {
        "fpr95": 100 * float(np.mean(ood_scores >= threshold95(id_scores))),
        "auroc": 100 * float(roc_auc_score(truth, scores)),
        "aupr": 100 * float(average_precision_score(truth, scores)),
        # OpenOOD's FPR95: the ID photos that are rejected where 95% of the OOD photos are.
        "fpr95_ood_positive": 100 * float(np.mean(-id_scores >= threshold95(-ood_scores))),
    }
