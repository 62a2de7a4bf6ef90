"""Run `sglang.launch_server` with SGLang's own models and attention, on a CPU for which it has no kernels.

The module patches in a PyTorch MoE operator, and builds Unlimited-OCR's vision towers at the sizes in the checkpoint's
config.
"""

import json
import runpy
from functools import partial
from pathlib import Path

import torch
from sglang.srt.models import deepseek, deepseek_ocr, unlimited_ocr
from sglang.srt.runtime_context import get_model


def apply_experts(hidden_states, w1, w2, topk_output, **_):
    """Replace SGLang's `fused_moe`: return the weighted sum of each row's selected SwiGLU experts.

    `hidden_states` and the result are [rows, hidden_size], `w1` is [experts, 2 * intermediate_size, hidden_size], and
    `w2` is [experts, hidden_size, intermediate_size].
    """
    output = torch.zeros_like(hidden_states)
    for expert_id in topk_output.topk_ids.unique():
        row_indices, topk_indices = (topk_output.topk_ids == expert_id).nonzero(as_tuple=True)
        gate, up = (hidden_states[row_indices] @ w1[expert_id].T).chunk(2, -1)
        weights = topk_output.topk_weights[row_indices, topk_indices, None].to(output.dtype)
        output.index_add_(0, row_indices, (torch.nn.functional.silu(gate) * up) @ w2[expert_id].T * weights)
    return output


def load_tower_config(name):
    """Return the section for the vision tower `name` from the served checkpoint's config.json."""
    return json.loads(Path(get_model().model_path, "config.json").read_text())["vision_config"]["width"][name]


def build_sam_encoder():
    config = load_tower_config("sam_vit_b")
    middle_channels, output_channels = config["downsample_channels"]
    size_options = {"depth": config["layers"], "embed_dim": config["width"], "num_heads": config["heads"]}
    attention_options = {"use_rel_pos": True, "global_attn_indexes": config["global_attn_indexes"], "window_size": 14}
    create_norm = partial(torch.nn.LayerNorm, eps=1e-6)
    encoder = deepseek_ocr.ImageEncoderViT(
        **size_options, **attention_options, norm_layer=create_norm, out_chans=middle_channels // 2
    )
    create_downsampling_conv = partial(torch.nn.Conv2d, kernel_size=3, stride=2, padding=1, bias=False)
    encoder.net_2 = create_downsampling_conv(middle_channels // 2, middle_channels)
    encoder.net_3 = create_downsampling_conv(middle_channels, output_channels)
    return encoder


def build_clip_encoder():
    config = load_tower_config("clip-l-14-224")
    size_options = {
        "num_layers": config["layers"],
        "hidden_size": config["width"],
        "ffn_hidden_size": 4 * config["width"],
    }
    head_options = dict.fromkeys(("num_heads", "num_attention_heads"), config["heads"])
    return deepseek_ocr.VitModel(
        deepseek_ocr.vit_model_cfg | size_options | head_options, freeze_embed=False, freeze_pre_norm=False
    )


# These patches are applied on import, because SGLang's spawned processes import this module without running `main`.
deepseek.fused_moe = apply_experts
unlimited_ocr.build_sam_vit_b = build_sam_encoder
unlimited_ocr.build_clip_l = build_clip_encoder


def main():
    runpy.run_module("sglang.launch_server", run_name="__main__")


if __name__ == "__main__":
    main()
