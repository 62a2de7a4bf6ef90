"""The `MultiModalModel` of DocOwl2."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from longread_backends.models.checkpoint import Checkpoint
from longread_backends.models.docowl import config
from longread_backends.models.docowl.compressor import DocOwlCompressor
from longread_backends.models.docowl.encoder import DocOwlTileEncoder
from longread_backends.models.llama import LlamaDecoder, LlamaDecoderConfig, LlamaDecoderLayer
from longread_backends.models.network import Decoder, ForwardBatch, MultiModalModel, merge_multimodal_embeddings
from longread_backends.models.vit import split_into_tiles
from longread_backends.models.weights import CheckpointWeights
from longread_backends.protocol.generation import Pixels
from longread_kernels.operators import Operators

_IMAGE_WEIGHT_SUFFIX = ".multiway.1"


class _MultiwayDecoderLayer(LlamaDecoderLayer):
    """A Llama layer with separate norms and key and value projections for image tokens."""

    weight_suffix = ".multiway.0"

    def __init__(
        self, config: LlamaDecoderConfig, weights: CheckpointWeights, prefix: str, ops: Operators, layer_index: int
    ) -> None:
        super().__init__(config, weights, prefix, ops, layer_index)
        self._image_kv_proj = ops.create_linear(self._load_kv_weight(weights, prefix, _IMAGE_WEIGHT_SUFFIX))
        self._image_norms = self._load_norms(weights, prefix, _IMAGE_WEIGHT_SUFFIX)
        weights.discard_tensor(f"{prefix}.self_attn.rotary_emb.inv_freq")  # Old releases of transformers saved it.

    def _apply_norm(self, hidden_states: Tensor, norm_index: int, batch: ForwardBatch) -> Tensor:
        normalized_states = super()._apply_norm(hidden_states, norm_index, batch)
        if (indices := batch.image_token_indices) is not None:
            normalized_states[indices] = self._ops.apply_norm(hidden_states[indices], *self._image_norms[norm_index])
        return normalized_states

    def _project_qkv(self, normalized_states: Tensor, batch: ForwardBatch) -> Tensor:
        qkv = super()._project_qkv(normalized_states, batch)
        if (indices := batch.image_token_indices) is not None:
            q_size = self._config.head_count * self._config.head_dim
            qkv[indices, q_size:] = self._image_kv_proj(normalized_states[indices])
        return qkv


class DocOwlModel:
    """A tile encoder, a compressor and a multiway Llama decoder. Each page is a global image and a tiled image."""

    image_token_id = config.IMAGE_TOKEN_ID

    def __init__(self, checkpoint: Checkpoint, weights: CheckpointWeights, ops: Operators) -> None:
        model_config = config.load_config(checkpoint)
        decoder_config = get_decoder_config(checkpoint)
        self.decoder: Decoder = LlamaDecoder(
            decoder_config, weights, "model", ops, tie_word_embeddings=False, layer_class=_MultiwayDecoderLayer
        )
        self._encoder = DocOwlTileEncoder(model_config, weights, ops)
        self._compressor = DocOwlCompressor(model_config, weights, ops)
        self._image_tokens_per_page = model_config.image_tokens_per_page

    def embed_prompt(
        self, prompt_token_ids: Sequence[int], images: Sequence[Pixels], chunk_size: int
    ) -> Iterator[Tensor]:
        image_token_count = len(images) // 2 * self._image_tokens_per_page
        image_embeddings = map(self._embed_page, images[::2], images[1::2])
        return merge_multimodal_embeddings(self, prompt_token_ids, image_token_count, image_embeddings)

    def _embed_page(self, global_image: Pixels, tiled_image: Pixels) -> Tensor:
        """Return the embeddings of one page, [image_tokens_per_page, hidden_size] in float32."""
        tile_size = len(global_image)
        tile_features = torch.stack([self._encoder(tile) for tile in split_into_tiles(tiled_image, tile_size)])
        tile_features = tile_features.unflatten(0, (len(tiled_image) // tile_size, -1))
        return self._compressor(self._encoder(global_image), tile_features)


def get_decoder_config(checkpoint: Checkpoint) -> LlamaDecoderConfig:
    return LlamaDecoderConfig.from_hf_config(config.load_config(checkpoint).text_config)


def load_model(checkpoint: Checkpoint, weights: CheckpointWeights, ops: Operators) -> MultiModalModel:
    return DocOwlModel(checkpoint, weights, ops)
