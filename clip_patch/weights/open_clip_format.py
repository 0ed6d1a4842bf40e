"""Read an open_clip CLIP or SigLIP, or a bare state dict of OpenAI's."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..spec import Preprocessing, ResNetSpec, Spec, TowerSpec, unsupported
from .store import State, fuse_projections, renamed

OPENAI_HEAD_WIDTH = 64
WIDEST_OPENAI_VIT = 1024
Config = Mapping[str, Any]

# The keys that may have any value. All others must be at open_clip's defaults, or at SigLIP's values.
_FREE_KEYS = {
    "model": {"embed_dim", "quick_gelu", "vision_cfg", "text_cfg", "custom_text", "init_logit_scale"},
    "vision": {"layers", "width", "head_width", "mlp_ratio", "patch_size", "image_size", "patch_dropout"},
    "text": {"layers", "width", "heads", "mlp_ratio", "context_length"},
}
_FREE_IN_SIGLIP = {
    "init_logit_bias", "timm_model_name", "timm_model_pretrained", "timm_model_kwargs", "timm_drop_path",
    "vocab_size", "hf_tokenizer_name", "tokenizer_kwargs", "norm_kwargs", "act_kwargs",
}  # fmt: skip
_SIGLIP_VALUES: dict[str, dict[str, Any]] = {
    "model": {},
    "vision": {"timm_pool": "map", "timm_proj": "none"},
    "text": {"no_causal_mask": True, "proj_bias": True, "pool_type": "last"},
}
_REASONS = {
    "image_seq_len": "it is a NaFlex model, whose resolution varies with the image",
    "timm_model_name": "its vision tower comes from timm, and is not SigLIP's",
    "hf_model_name": "its text tower is neither CLIP's nor SigLIP's",
    "hf_tokenizer_name": "it uses another tokenizer",
    "multimodal_cfg": "it has a caption decoder",
    "ls_init_value": "it uses LayerScale",
    "no_ln_pre": "its vision tower has no ln_pre",
}
_TIMM_RENAMES = (
    ("trunk.attn_pool.latent", "pool.probe"),
    ("trunk.attn_pool.norm.", "pool.ln_2."),
    ("trunk.attn_pool.mlp.", "pool.mlp."),
    ("trunk.attn_pool.", "pool.attn."),
    ("trunk.pos_embed", "positional_embedding"),
    ("trunk.patch_embed.proj", "conv1"),
    ("trunk.blocks", "transformer.resblocks"),
    ("trunk.norm.", "ln_post."),
    (".norm1.", ".ln_1."),
    (".norm2.", ".ln_2."),
    ("attn.qkv.", "attn.in_proj_"),
    ("attn.proj.", "attn.out_proj."),
    ("mlp.fc1", "mlp.c_fc"),
    ("mlp.fc2", "mlp.c_proj"),
    ("text_projection.bias", "text_bias"),
)


def read_spec(name: str, model: Config, preprocess: Config) -> Spec:
    """Read a model config, and refuse one that departs from OpenAI's structure and from SigLIP's."""
    if "vision_cfg" not in model or "text_cfg" not in model:
        raise unsupported(name, "it is not an image-text model")
    is_siglip = "siglip" in (model["vision_cfg"].get("timm_model_name") or "")
    vision, text = _checked_towers(name, model, is_siglip)
    resize_mode = preprocess.get("resize_mode", "squash" if is_siglip else "shortest")
    if not isinstance(vision["image_size"], int) or resize_mode not in ("shortest", "squash"):
        raise unsupported(name, "its input is not a cropped or squashed square")
    preprocessing = Preprocessing(
        vision["image_size"],
        tuple(preprocess.get("mean", (0.5,) * 3 if is_siglip else Preprocessing.mean)),
        tuple(preprocess.get("std", (0.5,) * 3 if is_siglip else Preprocessing.std)),
        preprocess.get("interpolation", Preprocessing.interpolation),
        resize_mode == "squash",
    )
    activation = _gelu((text["act_kwargs"] or {}).get("approximate"))
    if model.get("quick_gelu") or preprocess.get("quick_gelu"):
        activation = "quick_gelu"
    eps = (text["norm_kwargs"] or {}).get("eps", TowerSpec.eps)
    text_tower = TowerSpec(text["width"], text["layers"], text["heads"], activation, eps)
    if is_siglip:
        return Spec(_timm_tower(name, vision), text_tower, preprocessing, class_token=False, causal=False)
    width, layers, head_width = vision["width"], vision["layers"], vision["head_width"]
    if isinstance(layers, int):
        return Spec(TowerSpec(width, layers, width // head_width, activation), text_tower, preprocessing)
    return Spec(ResNetSpec(width, tuple(layers), width * 32 // head_width), text_tower, preprocessing)


def _checked_towers(name: str, model: Config, is_siglip: bool) -> tuple[Config, Config]:
    from open_clip.model import CLIPTextCfg, CLIPVisionCfg

    defaults = {"model": {}, "vision": asdict(CLIPVisionCfg()), "text": asdict(CLIPTextCfg())}
    given = {"model": dict(model), "vision": model["vision_cfg"], "text": model["text_cfg"]}
    departures: dict[str, Any] = {}
    for part, usual in defaults.items():
        free = _FREE_KEYS[part] | _FREE_IN_SIGLIP if is_siglip else _FREE_KEYS[part]
        expected = usual | _SIGLIP_VALUES[part] if is_siglip else usual
        settings = usual | given[part]
        departures |= {key: value for key, value in settings.items() if key not in free and value != expected.get(key)}
    if departures:
        key = next((key for key in _REASONS if key in departures), next(iter(departures)))
        raise unsupported(name, _REASONS.get(key, f"it sets {key}={departures[key]!r}"))
    return defaults["vision"] | given["vision"], defaults["text"] | given["text"]


def _timm_tower(name: str, vision: Config) -> TowerSpec:
    """The config only names timm's architecture, so that is built, without weights, and measured."""
    import timm

    if not timm.is_model(vision["timm_model_name"]):
        raise unsupported(name, f"timm {timm.__version__} has no {vision['timm_model_name']}")
    with torch.device("meta"):
        trunk: Any = timm.create_model(vision["timm_model_name"], **(vision.get("timm_model_kwargs") or {}))
    block = trunk.blocks[0]
    activation = _gelu("tanh" if "Tanh" in type(block.mlp.act).__name__ else getattr(block.mlp.act, "approximate", ""))
    return TowerSpec(trunk.embed_dim, len(trunk.blocks), block.attn.num_heads, activation, block.norm1.eps)


def _gelu(approximation: str | None) -> str:
    return "gelu_tanh" if approximation == "tanh" else "gelu"


def converted(state: Mapping[str, Tensor]) -> State:
    """With ``custom_text`` the text tower's keys have a prefix, and SigLIP's vision tower has timm's keys."""
    result = {key.removeprefix("text."): tensor for key, tensor in state.items()}
    if "visual.trunk.pos_embed" not in result:
        return result
    result = renamed(result, _TIMM_RENAMES)
    fuse_projections(result, ("q", "kv"))
    result["visual.positional_embedding"] = result["visual.positional_embedding"][0]
    if "text_projection.weight" in result:
        result["text_projection"] = result.pop("text_projection.weight").T
    return result


def spec_from_tensors(name: str, state: Mapping[str, Tensor]) -> Spec:
    """Read a bare state dict as OpenAI does: QuickGELU, and one head for every 64 channels."""

    def count(prefix: str) -> int:
        return len({key.removeprefix(prefix).split(".")[0] for key in state if key.startswith(prefix)})

    def tower(width: int, prefix: str) -> TowerSpec:
        if width > WIDEST_OPENAI_VIT or width % OPENAI_HEAD_WIDTH:
            raise InputError(
                f"The number of heads in {name} cannot be told from its tensors. "
                f"Name its open_clip architecture, as in --backbone ViT-H-14:{name}"
            )
        return TowerSpec(width, count(prefix), width // OPENAI_HEAD_WIDTH)

    if "visual.pool.probe" in state:
        raise InputError(f"{name} is a SigLIP, so it needs its open_clip_config.json and its tokenizer beside it.")
    try:
        text = tower(len(state["ln_final.weight"]), "transformer.resblocks.")
        if "visual.attnpool.positional_embedding" in state:
            width = len(state["visual.layer1.0.conv1.weight"])
            layers = tuple(count(f"visual.layer{stage}.") for stage in (1, 2, 3, 4))
            size = 32 * math.isqrt(len(state["visual.attnpool.positional_embedding"]) - 1)
            return Spec(ResNetSpec(width, layers, width * 32 // OPENAI_HEAD_WIDTH), text, Preprocessing(size))
        width, _, patch, _ = state["visual.conv1.weight"].shape
        size = patch * math.isqrt(len(state["visual.positional_embedding"]) - 1)
    except KeyError as missing:
        raise unsupported(name, f"it has no tensor {missing}") from None
    return Spec(tower(width, "visual.transformer.resblocks."), text, Preprocessing(size))
