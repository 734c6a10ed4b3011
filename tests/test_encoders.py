"""The encoders and the prompt against stock clip."""

import random

import clip
import huggingface_hub
import pytest
import torch
import torch.nn.functional as F
from helpers import draw_photo, random_clip, random_siglip, save_clip
from torchvision.transforms.functional import normalize

from apt_ood.clip import products
from apt_ood.clip.backbone import build_backbone, load_backbone
from apt_ood.clip.image_encoder import DESCRIPTORS
from apt_ood.clip.precision import Precision
from apt_ood.clip.siglip import Siglip
from apt_ood.clip.weights import HUB, HUB_FILE, PIXEL_MEAN, PIXEL_STD, read_tensors, weights_file
from apt_ood.errors import InputError
from prompt_learner import PromptLearner, WithOodPrompts

NAMES = ["cat", "great_white_shark", "hot dog", "hot", "jack-o'-lantern (carved)", "猫", "cat", "a " * 40 + "b"]


def stock_text(model, embeddings, tokens):
    """CLIP.encode_text on all 77 positions, with the given embeddings in place of the tokens' own."""
    hook = model.token_embedding.register_forward_hook(lambda *_: embeddings)
    try:
        return F.normalize(model.encode_text(tokens), dim=-1)
    finally:
        hook.remove()


def coop_text(model, context, names, position):
    n_ctx = context.shape[-2]
    names = [name.replace("_", " ") for name in names]
    tokens = clip.tokenize([f"{'X ' * n_ctx}{name}." for name in names])
    sentences = []
    for index, (name, row) in enumerate(zip(names, model.token_embedding(tokens), strict=True)):
        own = context[index] if context.ndim == 3 else context
        name_end = n_ctx + int(clip.tokenize(name).argmax())
        split = {"end": n_ctx, "middle": n_ctx // 2, "front": 0}[position]
        sentences.append(torch.cat([row[:1], own[:split], row[1 + n_ctx : name_end], own[split:], row[name_end:]]))
    return stock_text(model, torch.stack(sentences), tokens)


def assert_same_value_and_gradient(ours, theirs, parameters):
    direction = torch.randn_like(ours)
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)
    gradients = (torch.autograd.grad((text * direction).sum(), parameters) for text in (ours, theirs))
    for own, reference in zip(*gradients, strict=True):
        assert (own - reference).norm() < 1e-4 * reference.norm()


@pytest.mark.parametrize("position", ["end", "middle", "front"])
@pytest.mark.parametrize("specific", [False, True])
@pytest.mark.parametrize("options", [{}, {"n_ctx": 1}, {"n_ctx": 5, "class_chunk": 3}, {"ctx_init": "a photo of a"}])
def test_every_prompt_option(tiny, stock, position, specific, options):
    prompt = PromptLearner(tiny.text, NAMES, class_position=position, class_specific=specific, **options)
    assert_same_value_and_gradient(prompt(), coop_text(stock, prompt.ctx, NAMES, position), [prompt.ctx])


@pytest.mark.parametrize("seed", range(10))
def test_random_sentences(tiny, stock, seed):
    generator = random.Random(seed)
    longest = generator.choice([1, 3, 20, 70])
    texts = [
        " ".join(generator.choices("ab", k=generator.randint(0, longest))) for _ in range(generator.randint(1, 40))
    ]
    expected = F.normalize(stock.encode_text(clip.tokenize(texts)), dim=-1)
    torch.testing.assert_close(tiny.text.encode(texts), expected, atol=1e-5, rtol=0)


def test_initial_words_give_the_zero_shot_prompt(tiny):
    prompt = PromptLearner(tiny.text, NAMES, ctx_init="a_photo_of_a")
    torch.testing.assert_close(prompt(), prompt.zero_shot)


def test_ood_prompts(tiny, stock):
    prompt = WithOodPrompts(tiny.text, NAMES[:2], n_ctx=4, ood_prompts=3)
    tokens = clip.tokenize(["X X X X X."] * 3)
    rows = stock.token_embedding(tokens)
    embeddings = torch.cat(
        [rows[:, :1], prompt.ood_ctx[:4].expand(3, -1, -1), prompt.ood_ctx[4:, None], rows[:, 6:]], 1
    )
    assert_same_value_and_gradient(prompt.encode(100).ood_rows, stock_text(stock, embeddings, tokens), [prompt.ood_ctx])


def test_without_onednn(weights, stock, monkeypatch):
    monkeypatch.setattr(products, "uses_onednn", lambda weight: False)
    prompt = PromptLearner(
        build_backbone.__wrapped__("", weights, torch.device("cpu"), Precision(torch.float32), None).text, NAMES
    )
    assert_same_value_and_gradient(prompt(), coop_text(stock, prompt.ctx, NAMES, "end"), [prompt.ctx])


def test_name_too_long(tiny):
    PromptLearner(tiny.text, ["cat", "a " * 58])
    with pytest.raises(InputError, match="'a a a .*78 tokens"):
        PromptLearner(tiny.text, ["cat", "a " * 59])


def stock_image(model, pixels, module):
    """Stock CLIP's feature, and the input of one of its modules."""
    seen = []
    hook = module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    features = model.encode_image(normalize(pixels.permute(0, 3, 1, 2) / 255, PIXEL_MEAN, PIXEL_STD))
    hook.remove()
    return features, seen[0]


def assert_image_features(encoder, pixels, global_features, region_features):
    expected = F.normalize(torch.cat([global_features[:, None], region_features], dim=1), dim=-1)
    torch.testing.assert_close(encoder(pixels), expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(encoder(pixels, with_regions=False), expected[:, :1], atol=1e-5, rtol=0)


def test_vision_transformer(tiny, stock):
    pixels = torch.randint(256, (70, 32, 32, 3), dtype=torch.uint8)  # more than one chunk
    block = stock.visual.transformer.resblocks[-1]
    features, x = stock_image(stock, pixels, block)
    block.attn_mask = torch.full((17, 17), -torch.inf).fill_diagonal_(0)  # each patch attends to itself alone
    regions = stock.visual.ln_post(block(x)[1:].transpose(0, 1)) @ stock.visual.proj
    block.attn_mask = None
    assert_image_features(tiny.image, pixels, features, regions)


def test_resnet(tmp_path):
    model = random_clip(resnet=True)
    save_clip(model, tmp_path / "resnet.safetensors")
    pixels, pool = torch.randint(256, (3, 64, 64, 3), dtype=torch.uint8), model.visual.attnpool
    features, cells = stock_image(model, pixels, pool)
    regions = pool.c_proj(pool.v_proj(cells.flatten(2).transpose(1, 2)))
    encoder = load_backbone(str(tmp_path / "resnet.safetensors"), "cpu").image
    assert_image_features(encoder, pixels, features, regions)
    descriptors, late = encoder.encode(pixels, False, True), stock_image(model, pixels, model.visual.layer4)[1]
    assert [descriptors[name].shape[1] for name in DESCRIPTORS] == encoder.network.widths
    torch.testing.assert_close(descriptors["clip late"], pooled(late.flatten(2).mT, [5, 6, 9, 10]), atol=1e-5, rtol=0)


@pytest.mark.filterwarnings("ignore")
def test_weights_in_every_file_format_are_the_same_backbone(tiny, tmp_path):
    model = random_clip()
    torch.save(model.state_dict(), tmp_path / "state.pt")
    model.register_buffer("input_resolution", torch.tensor(32))  # as in OpenAI's archives
    torch.jit.trace(model, (torch.zeros(1, 3, 32, 32), clip.tokenize("a"))).save(tmp_path / "traced.pt")
    assert load_backbone(str(tmp_path / "traced.pt"), "cpu").digest == tiny.digest
    assert load_backbone(str(tmp_path / "state.pt"), "cpu", activation="quickgelu").digest == tiny.digest
    with pytest.raises(InputError, match="state.pt does not tell.*--activation"):
        load_backbone(str(tmp_path / "state.pt"), "cpu")


def test_the_activation_is_that_of_the_weights_configuration(tiny, tmp_path):
    model = random_clip()
    for block in (*model.transformer.resblocks, *model.visual.transformer.resblocks):
        block.mlp.gelu = torch.nn.GELU()
    backbone = load_backbone(str(save_clip(model, tmp_path / "laion.safetensors", quick_gelu=False)), "cpu")
    prompt, pixels = PromptLearner(backbone.text, NAMES), torch.randint(256, (3, 32, 32, 3), dtype=torch.uint8)
    assert_same_value_and_gradient(prompt(), coop_text(model, prompt.ctx, NAMES, "end"), [prompt.ctx])
    expected = F.normalize(stock_image(model, pixels, model.visual)[0], dim=-1)
    torch.testing.assert_close(backbone.image(pixels)[:, 0], expected, atol=1e-5, rtol=0)
    assert backbone.digest != tiny.digest  # so no cache or run mixes the two


def test_hub_weights_are_pinned_and_an_earlier_download_is_found(tmp_path, monkeypatch):
    repository, pinned = HUB["RN50"]
    folder = tmp_path / f"models--{repository.replace('/', '--')}"
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    asked = []
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, revision: asked.append(revision) or 1 / 0)
    with pytest.raises(InputError, match=f"could not download .*{pinned}"):
        weights_file("RN50")
    assert asked == [pinned]

    later = draw_photo(folder / "snapshots" / ("f" * 40) / HUB_FILE)
    (folder / "refs").mkdir()
    (folder / "refs/main").write_text("f" * 40)
    assert weights_file("RN50") == later  # with no network
    own = draw_photo(folder / "snapshots" / pinned / HUB_FILE)
    assert weights_file("RN50") == own and weights_file("RN50", digest="of a run on the later weights") == later


@pytest.mark.parametrize("name", ["bad.pt", "bad.safetensors", "other.pt", "absent.pt"])
def test_bad_weights(tmp_path, name):
    (tmp_path / "bad.pt").write_text("<html>")
    (tmp_path / "bad.safetensors").write_text("<html>")
    torch.save({"weight": torch.ones(2)}, tmp_path / "other.pt")
    with pytest.raises(InputError, match=name):
        load_backbone(str(tmp_path / name), "cpu")


def pooled(tokens, rows=slice(None)):
    """Of a 4 x 4 grid."""
    normed = (tokens - tokens.mean(2, keepdim=True)) / (tokens.var(2, correction=0, keepdim=True) + 1e-5).sqrt()
    return F.normalize(normed[:, rows].sum(dim=1), dim=-1)


def test_clips_descriptors(tiny, stock):
    pixels = torch.randint(256, (3, 32, 32, 3), dtype=torch.uint8)
    tokens = stock_image(stock, pixels, stock.visual.transformer.resblocks[1])[1].transpose(0, 1)[:, 1:]
    last = F.normalize(stock.visual.ln_post(stock_image(stock, pixels, stock.visual.ln_post)[1]), dim=-1)
    expected = {"clip last": last, "clip middle": pooled(tokens), "clip late": pooled(tokens, [5, 6, 9, 10])}
    ours = tiny.image.encode(pixels, with_regions=True, describe=True)
    torch.testing.assert_close({name: ours[name] for name in expected}, expected, atol=1e-5, rtol=0)


def test_siglip_equals_timms_and_torchs_layers(second):
    (image, text), ours = random_siglip(), Siglip(str(second), torch.device("cpu"), Precision(torch.float32))
    pixels = torch.randint(256, (3, 32, 32, 3), dtype=torch.uint8)
    images = pixels.permute(0, 3, 1, 2) / 127.5 - 1
    (middle,) = image.forward_intermediates(images, [2], output_fmt="NLC", intermediates_only=True)
    expected = {"siglip": F.normalize(image(images), dim=-1), "siglip middle": pooled(middle)}
    torch.testing.assert_close(ours.encode(pixels), expected, atol=1e-5, rtol=0)

    state = {name.removeprefix("text."): tensor for name, tensor in read_tensors(second / HUB_FILE).items()}
    x = text(state["token_embedding.weight"][torch.tensor([[2, 3, 4, 2, 7, 8, 0, 0]])] + state["positional_embedding"])
    last = F.layer_norm(x[:, -1], (64,), state["ln_final.weight"], state["ln_final.bias"])
    expected = F.normalize(last @ state["text_projection.weight"].T + state["text_projection.bias"], dim=-1)
    torch.testing.assert_close(ours.encode_names(["Sea_Lion!"]), expected, atol=1e-5, rtol=0)
