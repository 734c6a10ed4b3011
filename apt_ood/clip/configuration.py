"""open_clip's configuration file: the activation and pixel statistics, and whether the architecture is OpenAI's."""

from pathlib import Path
from typing import Any

from apt_ood import files
from apt_ood.clip.layers import HEAD_WIDTH
from apt_ood.clip.text_encoder import END, MAX_TOKENS
from apt_ood.clip.weights import OPENAI_PIXELS, PIXEL_MEAN, PIXEL_STD, PixelStatistics
from apt_ood.errors import InputError, first_few

# What the weights' shapes tell, or what matters to pre-training alone.
FREE = {"embed_dim", "quick_gelu", "init_logit_scale", "image_size", "layers", "width", "patch_size", "patch_dropout"}


def departures(model: dict[str, Any]) -> list[str]:
    """The settings that OpenAI's CLIP has not. Those that are not named here must be off."""
    vision, text = model.get("vision_cfg", {}), model.get("text_cfg", {})
    usual = {"mlp_ratio": 4, "final_ln_after_pool": False}
    parts = [
        ({name: value for name, value in model.items() if name not in ("vision_cfg", "text_cfg")}, {}),
        (vision, usual | {"head_width": HEAD_WIDTH, "pool_type": "tok", "pos_embed_type": "learnable"}),
        (text, usual | {"context_length": MAX_TOKENS, "vocab_size": END + 1, "pool_type": "argmax"}),
    ]
    parts[-1][1]["heads"] = text.get("width", 512) // HEAD_WIDTH
    return [
        f"{name} = {value}"
        for given, openai in parts
        for name, value in given.items()
        if name not in FREE and (value or None) != (openai.get(name) or None)
    ]


def read_configuration(file: Path) -> tuple[str | None, PixelStatistics]:
    if not file.is_file():
        return None, OPENAI_PIXELS
    try:
        config = files.read_json(file)
        model, pixels = config["model_cfg"], config.get("preprocess_cfg", {})
        if others := departures(model):
            raise InputError(
                f"{file} describes another architecture than OpenAI's CLIP ({first_few(others, 3)}). "
                "Choose a ViT-B, ViT-L or ResNet CLIP."
            )
        mean, std = (tuple(map(float, pixels.get(*each))) for each in [("mean", PIXEL_MEAN), ("std", PIXEL_STD)])
        return "quickgelu" if model.get("quick_gelu") else "gelu", (mean, std)
    except (KeyError, TypeError, AttributeError, ValueError):
        raise InputError(f"{file} has no sound model_cfg. Get it again from where the weights came.") from None
