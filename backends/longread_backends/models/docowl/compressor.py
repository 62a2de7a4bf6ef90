"""DocOwl2's compressor, in which each global image token cross-attends to the tile tokens of the same page region."""

import torch
from torch import Tensor
from torch.nn import functional

from longread_backends.models.docowl.config import DocOwlConfig
from longread_backends.models.layers import Mlp
from longread_backends.models.weights import CheckpointWeights
from longread_kernels.operators import Activation, Operators

_NORM_EPS = 1e-5
_INTERMEDIATE_NORM_EPS = 1e-6
_INTERMEDIATE_SIZE_MULTIPLE = 256  # The MLP's intermediate size is 8/3 of `hidden_size`, rounded up to this multiple.


class _CompressorLayer:
    """Cross-attention followed by a SwiGLU MLP."""

    def __init__(
        self, hidden_size: int, head_count: int, weights: CheckpointWeights, prefix: str, ops: Operators
    ) -> None:
        self._ops = ops
        self._head_count = head_count
        intermediate_size = -(-(8 * hidden_size // 3) // _INTERMEDIATE_SIZE_MULTIPLE) * _INTERMEDIATE_SIZE_MULTIPLE
        self._query_norm = weights.load_layer_norm(f"{prefix}.norm1", hidden_size, _NORM_EPS)
        self._kv_norm = weights.load_layer_norm(f"{prefix}.normk", hidden_size, _NORM_EPS)
        self._q_proj = ops.create_linear(*weights.load_linear(f"{prefix}.attention.query", hidden_size, hidden_size))
        kv_prefixes = f"{prefix}.attention.key", f"{prefix}.attention.value"
        self._kv_proj = ops.create_linear(*weights.load_fused_linear(kv_prefixes, hidden_size, hidden_size))
        self._out_proj = ops.create_linear(*weights.load_linear(f"{prefix}.output.out_proj", hidden_size, hidden_size))
        mlp_prefix = f"{prefix}.output.mlp"
        gate_up_prefixes = f"{mlp_prefix}.w1", f"{mlp_prefix}.w3"
        self._mlp = Mlp(
            ops,
            weights.load_layer_norm(f"{prefix}.output.norm2", hidden_size, _NORM_EPS),
            ops.create_linear(
                *weights.load_fused_linear(gate_up_prefixes, intermediate_size, hidden_size), Activation.SWIGLU
            ),
            ops.create_linear(*weights.load_linear(f"{mlp_prefix}.w2", hidden_size, intermediate_size)),
            weights.load_layer_norm(f"{mlp_prefix}.ffn_ln", intermediate_size, _INTERMEDIATE_NORM_EPS),
        )

    def __call__(self, global_features: Tensor, region_features: Tensor) -> Tensor:
        """Return the updated `global_features`, [tokens, hidden_size] in float32.

        `region_features` is [tokens * tiles, hidden_size], and token i attends to its i-th group of consecutive rows.
        The residual connection starts from the normalized `global_features`.
        """
        ops = self._ops
        token_count = len(global_features)
        normalized_states = ops.apply_norm(global_features, *self._query_norm)
        queries = self._q_proj(normalized_states).view(token_count, self._head_count, 1, -1)
        kv = self._kv_proj(ops.apply_norm(region_features, *self._kv_norm))
        kv = kv.view(token_count, len(region_features) // token_count, 2, self._head_count, -1)
        attention_output = functional.scaled_dot_product_attention(queries, *kv.permute(2, 0, 3, 1, 4))
        hidden_states = normalized_states.float()
        self._out_proj.add_to_residual(hidden_states, attention_output.reshape(token_count, -1))
        self._mlp(hidden_states)
        return hidden_states


class DocOwlCompressor:
    """Compresses a page's global and tile features to the token count of one tile, plus an end-of-image embedding."""

    def __init__(self, config: DocOwlConfig, weights: CheckpointWeights, ops: Operators) -> None:
        prefix = "model.hr_compressor"
        hidden_size = config.text_config["hidden_size"]
        head_count = config.compressor_config["high_reso_cross_num_att_heads"]
        self._patches_per_side = config.patches_per_side
        self._dtype = ops.dtype
        self._layers = [
            _CompressorLayer(hidden_size, head_count, weights, f"{prefix}.compressor_crossatt.layers.{i}", ops)
            for i in range(config.compressor_config["layer"])
        ]
        self._projector = ops.create_linear(*weights.load_linear(f"{prefix}.compressor_fc", hidden_size, hidden_size))
        self._eos_embedding = weights.load_float32_tensor(f"{prefix}.compressor_eos", 1, 1, hidden_size)[0]

    def __call__(self, global_features: Tensor, tile_features: Tensor) -> Tensor:
        """Return float32 [tokens + 1, hidden_size] for `global_features` of [tokens, hidden_size].

        `tile_features` is [rows, columns, tokens, hidden_size]. The tiles are joined into one feature map, in which
        each global token's region is a block of rows by columns features.
        """
        row_count, column_count, _, hidden_size = tile_features.shape
        feature_map = tile_features.unflatten(2, (self._patches_per_side, -1)).transpose(1, 2)
        region_features = feature_map.reshape(self._patches_per_side, row_count, -1, column_count, hidden_size)
        region_features = region_features.transpose(1, 2).reshape(-1, hidden_size)
        for layer in self._layers:
            global_features = layer(global_features, region_features)
        return torch.cat([self._projector.forward_float32(global_features.to(self._dtype)), self._eos_embedding])
