"""A tiny DocOwl2 in the published layout, and a slow, plain reference for it.

The encoder is the CLIP of transformers. The rest uses plain loops; a test compares the decoder with Llama.
"""

import io
import itertools
import json
import math
from types import SimpleNamespace

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from tests.support import REPOSITORY_ROOT

TINY_CONFIG = {
    "hidden_size": 48,
    "intermediate_size": 64,
    "layer_count": 2,
    "head_count": 4,
    "vocab_size": 500,
    "max_model_len": 200,
    "compressor_intermediate_size": 256,
    "compressor_head_count": 2,
    "vision_hidden_size": 24,
    "vision_intermediate_size": 40,
    "vision_layer_count": 2,
    "vision_head_count": 3,
    "tile_size": 32,
    "patch_size": 4,
}


def build_tensor_shapes(
    hidden_size,
    intermediate_size,
    layer_count,
    vocab_size,
    compressor_intermediate_size,
    vision_hidden_size,
    vision_intermediate_size,
    vision_layer_count,
    tile_size,
    patch_size,
    **_,
):
    shapes = {}

    def add_layer(name, *shape, bias=True):
        shapes.update({f"model.{name}.weight": shape} | ({f"model.{name}.bias": shape[:1]} if bias else {}))

    embedding_shapes = {
        "vision_model.embeddings.cls_token": (1, 1, vision_hidden_size),
        "vision2text.vit_eos": (1, 1, hidden_size),
    }
    embedding_shapes["vision_model.embeddings.position_embedding"] = (
        1,
        1 + (tile_size // patch_size) ** 2,
        vision_hidden_size,
    )
    embedding_shapes["hr_compressor.compressor_eos"] = 1, 1, hidden_size
    add_layer("vision_model.embeddings.patch_embed", vision_hidden_size, 3, patch_size, patch_size, bias=False)
    for name in ("vision_model.embeddings.pre_layernorm", "vision_model.post_layernorm", "vision2text.ln_q"):
        add_layer(name, vision_hidden_size)
    parts = {
        "self_attn.query_key_value": (3 * vision_hidden_size, vision_hidden_size),
        "self_attn.dense": (vision_hidden_size, vision_hidden_size),
    }
    parts |= {
        "mlp.fc1": (vision_intermediate_size, vision_hidden_size),
        "mlp.fc2": (vision_hidden_size, vision_intermediate_size),
    }
    parts |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (vision_hidden_size,))
    for n, (name, shape) in itertools.product(range(vision_layer_count), parts.items()):
        add_layer(f"vision_model.encoder.layers.{n}.{name}", *shape)
    add_layer("vision2text.reducer_before.0", 4 * vision_hidden_size, vision_hidden_size, 1, 4)
    add_layer("vision2text.reducer", vision_hidden_size, vision_hidden_size, 1, 4)
    add_layer("vision2text.visual_fc", hidden_size, vision_hidden_size)
    parts = dict.fromkeys(
        ("attention.query", "attention.key", "attention.value", "output.out_proj"), (hidden_size, hidden_size)
    )
    parts |= dict.fromkeys(("norm1", "normk", "output.norm2"), (hidden_size,)) | {
        "output.mlp.ffn_ln": (compressor_intermediate_size,)
    }
    parts |= {
        "output.mlp.w1": (compressor_intermediate_size, hidden_size),
        "output.mlp.w3": (compressor_intermediate_size, hidden_size),
        "output.mlp.w2": (hidden_size, compressor_intermediate_size),
    }
    for n, (name, shape) in itertools.product(range(2), parts.items()):
        add_layer(f"hr_compressor.compressor_crossatt.layers.{n}.{name}", *shape)
    add_layer("hr_compressor.compressor_fc", hidden_size, hidden_size)
    add_layer("embed_tokens", vocab_size, hidden_size, bias=False)
    add_layer("norm", hidden_size, bias=False)
    parts = {f"self_attn.{x}_proj": (hidden_size, hidden_size) for x in "qo"} | {
        "mlp.down_proj": (hidden_size, intermediate_size)
    }
    parts |= {f"mlp.{x}_proj": (intermediate_size, hidden_size) for x in ("gate", "up")}
    parts |= {
        f"self_attn.{x}_proj.multiway.{modality}": (hidden_size, hidden_size) for x in "kv" for modality in (0, 1)
    }
    parts |= {
        f"{x}_layernorm.multiway.{modality}": (hidden_size,) for x in ("input", "post_attention") for modality in (0, 1)
    }
    for n, (name, shape) in itertools.product(range(layer_count), parts.items()):
        add_layer(f"layers.{n}.{name}", *shape, bias=False)
    return (
        shapes
        | {f"model.{name}": shape for name, shape in embedding_shapes.items()}
        | {"lm_head.weight": (vocab_size, hidden_size)}
    )


def save_tiny_checkpoint(checkpoint_directory):
    from sentencepiece import SentencePieceTrainer

    tiny = SimpleNamespace(**TINY_CONFIG)
    vision = {
        "hidden_size": tiny.vision_hidden_size,
        "intermediate_size": tiny.vision_intermediate_size,
        "image_size": tiny.tile_size,
    }
    vision |= {"num_hidden_layers": tiny.vision_layer_count, "num_attention_heads": tiny.vision_head_count}
    vision |= {"patch_size": tiny.patch_size, "layer_norm_eps": 1e-6}
    visual = {"visual_model": vision, "visual_hreducer": {"conv_shape": "1x4", "hidden_size": tiny.vision_hidden_size}}
    visual["visual_hrcompressor"] = {"layer": 2, "high_reso_cross_num_att_heads": tiny.compressor_head_count}
    config = {
        "model_type": "mplug_docowl",
        "hidden_size": tiny.hidden_size,
        "intermediate_size": tiny.intermediate_size,
    }
    config |= {
        "num_hidden_layers": tiny.layer_count,
        "num_attention_heads": tiny.head_count,
        "vocab_size": tiny.vocab_size,
    }
    config |= {"rms_norm_eps": 1e-6, "max_position_embeddings": tiny.max_model_len, "visual_config": visual}
    (checkpoint_directory / "config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    tensors = {
        name: torch.randn(shape) * 0.25 + ("norm" in name and "weight" in name)
        for name, shape in build_tensor_shapes(**TINY_CONFIG).items()
    }
    tensors["lm_head.weight"][2] = 0  # so that the EOS token is never chosen
    save_file(tensors, checkpoint_directory / "model.safetensors")
    llama = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "split_digits": True}
    text = iter(
        ["USER: <img 1> ASSISTANT: Recognize texts in image 2"] * 50
        + (REPOSITORY_ROOT / "LICENSE").read_text().split("\n")
    )
    options = {"vocab_size": tiny.vocab_size, "remove_extra_whitespaces": False, "minloglevel": 2, "num_threads": 1}
    SentencePieceTrainer.train(sentence_iterator=text, model_writer=(model := io.BytesIO()), **llama, **options)
    (checkpoint_directory / "tokenizer.model").write_bytes(model.getvalue())
    return checkpoint_directory


class ReferenceDocOwl:
    def __init__(self, checkpoint_directory):
        from sentencepiece import SentencePieceProcessor

        self.config = json.loads((checkpoint_directory / "config.json").read_text())
        self.weights = {
            name.removeprefix("model."): x for name, x in load_file(checkpoint_directory / "model.safetensors").items()
        }
        self.tokenizer = SentencePieceProcessor(model_file=str(checkpoint_directory / "tokenizer.model"))
        self._clip = self._build_clip()

    def _build_clip(self):
        from transformers import CLIPVisionConfig, CLIPVisionModel

        vision_config = self.config["visual_config"]["visual_model"]
        clip, weights = CLIPVisionModel(CLIPVisionConfig(**vision_config, hidden_act="quick_gelu")).eval(), self.weights
        names = {"patch_embedding": "patch_embed", "pre_layrnorm": "embeddings.pre_layernorm", "out_proj": "dense"}
        names |= {"layer_norm1": "input_layernorm", "layer_norm2": "post_attention_layernorm"}
        names |= {"class_embedding": "cls_token", "position_embedding.weight": "position_embedding"}
        for name, parameter in clip.named_parameters():
            tensor_name = "vision_model." + name.removeprefix("vision_model.")
            for clip_fragment, checkpoint_fragment in names.items():
                tensor_name = tensor_name.replace(clip_fragment, checkpoint_fragment)
            if part := next((x for x in "qkv" if f".{x}_proj" in tensor_name), None):
                fused = weights[tensor_name.replace(f"{part}_proj", "query_key_value")].chunk(
                    3 * vision_config["num_attention_heads"]
                )
                parameter.data = torch.cat(fused["qkv".index(part) :: 3])
            else:
                parameter.data = weights[tensor_name].view(parameter.shape)
        return clip

    def _apply_linear(self, name, x):
        return functional.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def _apply_layer_norm(self, name, x, eps=1e-5):
        return functional.layer_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], self.weights[f"{name}.bias"], eps)

    def _encode_tile(self, pixels):
        """Return one tile's features, [rows, columns, hidden_size]."""
        mean, deviation = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
        image = torch.tensor((pixels / np.float64(255) - mean) / deviation).float().permute(2, 0, 1)[None]
        x = self._apply_layer_norm("vision_model.post_layernorm", self._clip(image).last_hidden_state[0, 1:], 1e-6)
        side, width = math.isqrt(len(x)), x.shape[1]

        def apply_convolution(name, x):
            return functional.conv2d(
                x, self.weights[f"vision2text.{name}.weight"], self.weights[f"vision2text.{name}.bias"], (1, 4)
            )

        narrow = functional.gelu(apply_convolution("reducer_before.0", x.T.reshape(width, side, side)))
        spread = torch.stack(
            [narrow[column % 4 * width : (column % 4 + 1) * width, :, column // 4] for column in range(side)], 2
        )
        return self._apply_linear("vision2text.visual_fc", apply_convolution("reducer", spread).permute(1, 2, 0))

    def _compress_token(self, x, details):
        for name in (f"hr_compressor.compressor_crossatt.layers.{n}" for n in range(2)):
            x, normed_details = (
                self._apply_layer_norm(f"{name}.norm1", x),
                self._apply_layer_norm(f"{name}.normk", details),
            )
            sources = {"query": x, "key": normed_details, "value": normed_details}.items()
            parts = (
                self._apply_linear(f"{name}.attention.{part}", y).chunk(TINY_CONFIG["compressor_head_count"], -1)
                for part, y in sources
            )
            heads = [(k @ q / len(q) ** 0.5).softmax(0) @ v for q, k, v in zip(*parts, strict=True)]
            x = x + self._apply_linear(f"{name}.output.out_proj", torch.cat(heads))
            z, mlp = self._apply_layer_norm(f"{name}.output.norm2", x), f"{name}.output.mlp"
            inner = functional.silu(self._apply_linear(f"{mlp}.w1", z)) * self._apply_linear(f"{mlp}.w3", z)
            x = x + self._apply_linear(f"{mlp}.w2", self._apply_layer_norm(f"{mlp}.ffn_ln", inner, 1e-6))
        return self._apply_linear("hr_compressor.compressor_fc", x)

    def _encode_page(self, global_image, mosaic):
        side = len(global_image)
        rows, columns = (length // side for length in mosaic.shape[:2])
        bands = (np.split(band, columns, 1) for band in np.split(mosaic, rows))
        joined, tokens = (
            torch.cat([torch.cat([*map(self._encode_tile, band)], 1) for band in bands]),
            self._encode_tile(global_image),
        )
        compressed = [
            self._compress_token(tokens[i, j], joined[i * rows :][:rows, j * columns :][:, :columns].flatten(0, 1))
            for i, j in itertools.product(*map(range, tokens.shape[:2]))
        ]
        return [*compressed, self.weights["hr_compressor.compressor_eos"][0, 0]]

    def compute_logits(self, hidden_states, modality_indices):
        """Return the logits of the last position."""

        def apply_by_modality(name, y, apply):
            return torch.stack(
                [
                    apply(self.weights[f"{name}.multiway.{modality}.weight"], row)
                    for row, modality in zip(y, modality_indices, strict=True)
                ]
            )

        def apply_rms_norm(weight, row):
            return weight * row / (row.square().mean() + 1e-6).sqrt()

        def split_heads(y, use_rope=True):
            y = y.view(len(y), TINY_CONFIG["head_count"], -1)
            half = y.shape[2] // 2
            angles = torch.arange(len(y))[:, None, None] * 10000 ** (-torch.arange(half) / half)
            pairs = torch.complex(y[..., :half], y[..., half:]) * (1j * angles).exp()
            return (torch.cat([pairs.real, pairs.imag], 2) if use_rope else y).transpose(0, 1)

        for name in (f"layers.{n}" for n in range(TINY_CONFIG["layer_count"])):
            y = apply_by_modality(f"{name}.input_layernorm", hidden_states, apply_rms_norm)
            k, v = (apply_by_modality(f"{name}.self_attn.{part}_proj", y, torch.matmul) for part in "kv")
            q = split_heads(self._apply_linear(f"{name}.self_attn.q_proj", y))
            attended = functional.scaled_dot_product_attention(q, split_heads(k), split_heads(v, False), is_causal=True)
            hidden_states = hidden_states + self._apply_linear(
                f"{name}.self_attn.o_proj", attended.transpose(0, 1).flatten(1)
            )
            y = apply_by_modality(f"{name}.post_attention_layernorm", hidden_states, apply_rms_norm)
            gate, up = (self._apply_linear(f"{name}.mlp.{part}_proj", y) for part in ("gate", "up"))
            hidden_states = hidden_states + self._apply_linear(f"{name}.mlp.down_proj", functional.silu(gate) * up)
        return self._apply_linear("lm_head", apply_rms_norm(self.weights["norm.weight"], hidden_states[-1]))

    @torch.inference_mode()
    def generate_tokens(self, prompt_text, page_images):
        """Yield greedy token ids and their log-probabilities, without end."""
        table = self.weights["embed_tokens.weight"]
        rows = [table[1]]
        modality_indices = [0]
        for piece, images in itertools.zip_longest(prompt_text.split("<|image|>"), page_images):
            ids = self.tokenizer.encode(piece)
            page = self._encode_page(*images) if images else []
            rows += [*table[ids], *page]
            modality_indices += [0] * len(ids) + [1] * len(page)
        while True:
            logprob, token = self.compute_logits(torch.stack(rows), modality_indices).log_softmax(0).max(0)
            rows.append(table[token])
            modality_indices.append(0)
            yield int(token), float(logprob)
