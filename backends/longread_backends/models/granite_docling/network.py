"""The `MultiModalModel` of granite-docling."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice

import numpy as np
from PIL import Image
from torch import Tensor

from longread_backends.models.checkpoint import Checkpoint
from longread_backends.models.granite_docling.siglip import SiglipTileEncoder
from longread_backends.models.llama import LlamaDecoder, LlamaDecoderConfig
from longread_backends.models.network import Decoder, MultiModalModel, merge_multimodal_embeddings
from longread_backends.models.vit import split_into_tiles
from longread_backends.models.weights import CheckpointWeights
from longread_backends.protocol.generation import Pixels
from longread_kernels.operators import Operators

_WHITE_PIXEL_VALUE = 255
# Encoding a tile counts as this many times its tokens against `chunk_size`. On a CPU, `chunk_size` is small, so tiles
# are encoded one at a time, which keeps the activations in the CPU cache.
_TILE_COST_FACTOR = 4


class GraniteDoclingModel:
    """A SigLIP tile encoder with a Llama decoder."""

    def __init__(self, checkpoint: Checkpoint, weights: CheckpointWeights, ops: Operators) -> None:
        hf_config = checkpoint.read_json("config.json")
        decoder_config = get_decoder_config(checkpoint)
        self.decoder: Decoder = LlamaDecoder(
            decoder_config, weights, "model.text_model", ops, tie_word_embeddings=hf_config["tie_word_embeddings"]
        )
        self._encoder = SiglipTileEncoder(hf_config, weights, ops)
        self.image_token_id: int = hf_config["image_token_id"]
        self._tile_size: int = hf_config["vision_config"]["image_size"]

    def embed_prompt(
        self, prompt_token_ids: Sequence[int], images: Sequence[Pixels], chunk_size: int
    ) -> Iterator[Tensor]:
        tile_count = sum(image.size // (3 * self._tile_size**2) + 1 for image in images)
        image_token_count = tile_count * self._encoder.tokens_per_tile
        tiles = (tile for image in images for tile in self._split_image(image))
        image_embeddings = self._encode_tiles(tiles, chunk_size)
        return merge_multimodal_embeddings(self, prompt_token_ids, image_token_count, image_embeddings)

    def _split_image(self, image: Pixels) -> Iterator[Pixels]:
        """Yield the tiles of `image` in row-major order, followed by the whole image resized to one tile."""
        yield from split_into_tiles(image, self._tile_size)
        yield np.asarray(Image.fromarray(image).resize((self._tile_size, self._tile_size), Image.Resampling.LANCZOS))

    def _encode_tiles(self, tiles: Iterator[Pixels], chunk_size: int) -> Iterator[Tensor]:
        """Yield [tokens_per_tile, hidden_size] for each of `tiles`. All-white tiles use a cached embedding."""
        batch_size = max(1, chunk_size // (_TILE_COST_FACTOR * self._encoder.tokens_per_tile))
        while batch := list(islice(tiles, batch_size)):
            blank_mask = [tile.min() == _WHITE_PIXEL_VALUE for tile in batch]
            content_tiles = [tile for tile, is_blank in zip(batch, blank_mask, strict=True) if not is_blank]
            embeddings = iter(self._encoder(content_tiles) if content_tiles else ())
            yield from (self._blank_tile_embedding if is_blank else next(embeddings) for is_blank in blank_mask)

    @cached_property
    def _blank_tile_embedding(self) -> Tensor:
        """The embedding of an all-white tile, which is reusable because tiles are encoded independently."""
        return self._encoder([np.full((self._tile_size, self._tile_size, 3), _WHITE_PIXEL_VALUE, np.uint8)])[0]


def get_decoder_config(checkpoint: Checkpoint) -> LlamaDecoderConfig:
    return LlamaDecoderConfig.from_hf_config(checkpoint.read_json("config.json")["text_config"])


def load_model(checkpoint: Checkpoint, weights: CheckpointWeights, ops: Operators) -> MultiModalModel:
    return GraniteDoclingModel(checkpoint, weights, ops)
