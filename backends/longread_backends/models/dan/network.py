"""The `MultiModalModel` of DAN."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from longread_backends.models.checkpoint import Checkpoint
from longread_backends.models.dan.decoder import DanDecoder, compute_sinusoidal_embeddings
from longread_backends.models.dan.encoder import DanEncoder
from longread_backends.models.dan.image_processor import count_image_tokens
from longread_backends.models.network import Decoder, DecoderConfig, MultiModalModel, merge_multimodal_embeddings
from longread_backends.models.weights import CheckpointWeights
from longread_backends.protocol.generation import Pixels
from longread_kernels.operators import Operators


class DanModel:
    """DAN's convolutional encoder and transformer decoder. The `<pad>` token is the image placeholder."""

    def __init__(self, checkpoint: Checkpoint, weights: CheckpointWeights, ops: Operators) -> None:
        decoder_config = get_decoder_config(checkpoint)
        self.decoder: Decoder = DanDecoder(decoder_config, weights, ops)
        self._encoder = DanEncoder(decoder_config.hidden_size, weights, ops.device)
        self.image_token_id = decoder_config.vocab_size - 1

    def embed_prompt(
        self, prompt_token_ids: Sequence[int], images: Sequence[Pixels], chunk_size: int
    ) -> Iterator[Tensor]:
        image_token_count = sum(count_image_tokens(image.shape[1], image.shape[0]) for image in images)
        return merge_multimodal_embeddings(self, prompt_token_ids, image_token_count, map(self._embed_image, images))

    def _embed_image(self, image: Pixels) -> Tensor:
        """Return the features of `image` plus 2D sinusoidal position embeddings, as [rows * columns, hidden_size]."""
        features = self._encoder(image)
        *grid_shape, hidden_size = features.shape
        row_embeddings, column_embeddings = (
            compute_sinusoidal_embeddings(torch.arange(length, device=features.device), hidden_size // 4, hidden_size)
            for length in grid_shape
        )
        position_embeddings = torch.cat(torch.broadcast_tensors(row_embeddings[:, None], column_embeddings[None]), 2)
        return (features + position_embeddings).flatten(0, 1)


def get_decoder_config(checkpoint: Checkpoint) -> DecoderConfig:
    config = checkpoint.read_json("config.json")
    return DecoderConfig.create_multi_head(
        layer_count=config["layers"],
        hidden_size=config["hidden"],
        intermediate_size=config["inner"],
        head_count=config["heads"],
        vocab_size=config["symbols"] + 3,  # Includes `<end>`, `<start>` and `<pad>`.
        norm_eps=1e-5,
    )


def load_model(checkpoint: Checkpoint, weights: CheckpointWeights, ops: Operators) -> MultiModalModel:
    return DanModel(checkpoint, weights, ops)
