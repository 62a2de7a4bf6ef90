"""The `MultiModalModel` of Unlimited-OCR."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor

from longread_backends.models.checkpoint import Checkpoint
from longread_backends.models.llama import LlamaDecoder, LlamaDecoderConfig
from longread_backends.models.moe import MoEConfig
from longread_backends.models.network import Decoder, MultiModalModel, merge_multimodal_embeddings
from longread_backends.models.unlimited_ocr import config
from longread_backends.models.unlimited_ocr.clip import ClipEncoder
from longread_backends.models.unlimited_ocr.image_processor import (
    PIXELS_PER_TOKEN,
    TILE_SIZE,
    count_image_tokens,
    is_base_image,
)
from longread_backends.models.unlimited_ocr.sam import SamEncoder
from longread_backends.models.vit import split_into_tiles
from longread_backends.models.weights import CheckpointWeights
from longread_backends.protocol.generation import Pixels
from longread_kernels.operators import Operators


class UnlimitedOcrModel:
    """DeepEncoder (SAM and CLIP), a linear projector and a Llama decoder with MoE layers."""

    def __init__(self, checkpoint: Checkpoint, weights: CheckpointWeights, ops: Operators) -> None:
        hf_config = checkpoint.read_json("config.json")
        decoder_config = get_decoder_config(checkpoint)
        vision_config = config.parse_vision_config(hf_config)
        hidden_size = decoder_config.hidden_size
        self.decoder: Decoder = LlamaDecoder(decoder_config, weights, "model", ops, tie_word_embeddings=False)
        self._sam = SamEncoder(vision_config, weights, "model.sam_model", ops)
        self._clip = ClipEncoder(vision_config, weights, "model.vision_model", ops)
        self._projector = ops.create_linear(
            *weights.load_linear("model.projector.layers", hidden_size, 2 * vision_config.clip.hidden_size)
        )
        self._newline_embedding = weights.load_float32_tensor("model.image_newline", hidden_size)
        self._separator_embedding = weights.load_float32_tensor("model.view_seperator", hidden_size)[None]
        self._dtype = ops.dtype
        self.image_token_id = config.get_image_token_id(hf_config)

    def embed_prompt(
        self, prompt_token_ids: Sequence[int], images: Sequence[Pixels], chunk_size: int
    ) -> Iterator[Tensor]:
        image_token_count = sum(map(count_image_tokens, images))
        image_embeddings = self._embed_images(images, chunk_size)
        return merge_multimodal_embeddings(self, prompt_token_ids, image_token_count, image_embeddings)

    def _embed_images(self, images: Sequence[Pixels], chunk_size: int) -> Iterator[Tensor]:
        """Yield [tokens, hidden_size] for each of `images`. Consecutive base images are encoded in batches."""
        for is_base, group in groupby(images, is_base_image):
            if is_base:
                for grid in self._encode_square_images(list(group), chunk_size):
                    yield torch.cat([self._flatten_with_newlines(grid), self._separator_embedding])
            else:
                yield from (self._embed_tiled_image(image, chunk_size) for image in group)

    def _embed_tiled_image(self, image: Pixels, chunk_size: int) -> Tensor:
        """Encode the tiles of `image` independently, join them into one grid, and return [tokens, hidden_size]."""
        tiles = split_into_tiles(image, TILE_SIZE)
        grids = torch.stack(list(self._encode_square_images(tiles, chunk_size)))
        grids = grids.unflatten(0, (len(image) // TILE_SIZE, -1))
        return self._flatten_with_newlines(grids.transpose(1, 2).flatten(2, 3).flatten(0, 1))

    def _flatten_with_newlines(self, grid: Tensor) -> Tensor:
        """Append the newline embedding to each row of `grid`, [rows, columns, hidden_size], and join the rows."""
        return torch.cat([grid, self._newline_embedding.expand(len(grid), 1, -1)], 1).flatten(0, 1)

    def _encode_square_images(self, images: list[Pixels], chunk_size: int) -> Iterator[Tensor]:
        """Yield float32 [rows, columns, hidden_size] for each of `images`, in batches of about `chunk_size` tokens."""
        tokens_per_image = (len(images[0]) // PIXELS_PER_TOKEN) ** 2
        batch_size = max(1, chunk_size // tokens_per_image)
        for start in range(0, len(images), batch_size):
            sam_features = self._sam(images[start : start + batch_size])
            features = torch.cat([self._clip(sam_features), sam_features], -1).to(self._dtype)
            yield from self._projector.forward_float32(features.flatten(0, 2)).unflatten(0, features.shape[:3])


def get_decoder_config(checkpoint: Checkpoint) -> LlamaDecoderConfig:
    text_config = config.parse_text_config(checkpoint.read_json("config.json"))
    moe_config = MoEConfig(
        first_moe_layer_index=text_config["first_k_dense_replace"],
        routed_expert_count=text_config["n_routed_experts"],
        experts_per_token=text_config["num_experts_per_tok"],
        shared_expert_count=text_config["n_shared_experts"],
        intermediate_size=text_config["moe_intermediate_size"],
    )
    return replace(LlamaDecoderConfig.from_hf_config(text_config), moe_config=moe_config)


def load_model(checkpoint: Checkpoint, weights: CheckpointWeights, ops: Operators) -> MultiModalModel:
    return UnlimitedOcrModel(checkpoint, weights, ops)
