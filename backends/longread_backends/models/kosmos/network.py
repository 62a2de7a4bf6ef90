"""The `MultiModalModel` of KOSMOS-2.5."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from longread_backends.models.checkpoint import Checkpoint
from longread_backends.models.kosmos import config
from longread_backends.models.kosmos.decoder import KosmosDecoder
from longread_backends.models.kosmos.encoder import KosmosEncoder
from longread_backends.models.kosmos.processor import TOKENIZER_FILENAME
from longread_backends.models.network import Decoder, DecoderConfig, MultiModalModel, merge_multimodal_embeddings
from longread_backends.models.weights import CheckpointWeights
from longread_backends.protocol.generation import Pixels
from longread_kernels.operators import Operators


class KosmosModel:
    """The KOSMOS-2.5 encoder and decoder. Each image's embeddings are enclosed in those of `<image>` and `</image>`."""

    def __init__(self, checkpoint: Checkpoint, weights: CheckpointWeights, ops: Operators) -> None:
        model_config = config.load_config(checkpoint)
        decoder_config = get_decoder_config(checkpoint)
        embedding_scale = decoder_config.hidden_size**0.5 if model_config.text_config["scale_embedding"] else 1
        self.decoder: Decoder = KosmosDecoder(decoder_config, embedding_scale, weights, ops)
        self._encoder = KosmosEncoder(model_config, weights, ops)
        self._tokens_per_image = model_config.latent_query_count + 2  # Includes the two delimiters.
        vocab = checkpoint.load_tokenizer(TOKENIZER_FILENAME).get_vocab()
        self.image_token_id: int = vocab["<image>"]
        self._delimiter_embeddings = self.decoder.embed_tokens([self.image_token_id, vocab["</image>"]])

    def embed_prompt(
        self, prompt_token_ids: Sequence[int], images: Sequence[Pixels], chunk_size: int
    ) -> Iterator[Tensor]:
        image_token_count = self._tokens_per_image * len(images)
        return merge_multimodal_embeddings(self, prompt_token_ids, image_token_count, map(self._embed_image, images))

    def _embed_image(self, image: Pixels) -> Tensor:
        return torch.cat([self._delimiter_embeddings[:1], self._encoder(image), self._delimiter_embeddings[1:]])


def get_decoder_config(checkpoint: Checkpoint) -> DecoderConfig:
    text_config = config.load_config(checkpoint).text_config
    return DecoderConfig.create_multi_head(
        layer_count=text_config["layers"],
        hidden_size=text_config["embed_dim"],
        intermediate_size=text_config["ffn_dim"],
        head_count=text_config["attention_heads"],
        vocab_size=text_config["vocab_size"],
        norm_eps=text_config["layer_norm_eps"],
    )


def load_model(checkpoint: Checkpoint, weights: CheckpointWeights, ops: Operators) -> MultiModalModel:
    return KosmosModel(checkpoint, weights, ops)
