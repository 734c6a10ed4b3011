"""Few-shot OOD detection with CLIP: the library behind the scripts, of which it imports none."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from apt_ood.scoring.predictor import Prediction, Predictor

__all__ = ["Prediction", "Predictor"]


def __getattr__(name: str) -> Any:
    """torch is imported on first use, so that the scripts answer --help at once."""
    if name not in __all__:
        raise AttributeError(name)
    import apt_ood.scoring.predictor

    return getattr(apt_ood.scoring.predictor, name)
