"""Convert DocOwl2's SentencePiece model, the only tokenizer file in its checkpoint, to a `tokenizers.Tokenizer`."""

from pathlib import Path

from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer, decoders, models, normalizers

_METASPACE = "▁"


def load_sentencepiece_tokenizer(path: Path) -> Tokenizer:
    """Load the SentencePiece BPE model at `path`, ordering its merges by descending piece score.

    The tokenizer neither adds nor strips a leading space, so it can also encode and decode the continuation of a text.
    """
    sentencepiece = SentencePieceProcessor(model_file=str(path))
    vocab = {sentencepiece.id_to_piece(token_id): token_id for token_id in range(sentencepiece.get_piece_size())}
    splits = ((token_id, piece[:i], piece[i:]) for piece, token_id in vocab.items() for i in range(1, len(piece)))
    ranked_merges = sorted(
        (-sentencepiece.get_score(token_id), vocab[left], left, right)
        for token_id, left, right in splits
        if left in vocab and right in vocab
    )
    merges = [(left, right) for *_, left, right in ranked_merges]
    unk_token = sentencepiece.id_to_piece(sentencepiece.unk_id())
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token=unk_token, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", _METASPACE)
    tokenizer.decoder = decoders.Sequence([decoders.Replace(_METASPACE, " "), decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer
