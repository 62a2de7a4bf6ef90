"""DAN with random weights, built from the `atr-dan` package that `make environments` installs in .venv/oracles."""

import runpy
import sys
from unittest import mock

import numpy as np
import torch

from bench import REPOSITORY_ROOT

REFERENCE_SOURCE_DIRECTORY = REPOSITORY_ROOT / ".venv" / "oracles" / "dan" / "ocr"
RIMES_TAGS = "ⓢⓈⓡⓇⓦⓌⓨⓎⓞⓄⓑⒷⓟⓅ"
READ_TAGS = "ⓟⓅⓝⓃⓢⓈⓐⒶⓑⒷ"
CHARSET = sorted("\n .,'éè0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ" + RIMES_TAGS)


class ReferenceDan:
    """The upstream DAN encoder and a decoder of `layer_count` layers, with seeded random weights."""

    def __init__(self, layer_count):
        mocked_module_names = dict.fromkeys(
            ("torchaudio", "torchaudio.models", "torchaudio.models.decoder", "dan", "dan.utils")
        )
        with mock.patch.dict(sys.modules, {name: mock.Mock() for name in mocked_module_names}):
            encoder_namespace, decoder_namespace = (
                runpy.run_path(str(REFERENCE_SOURCE_DIRECTORY / name)) for name in ("encoder.py", "decoder.py")
            )
        config = {"enc_dim": 256, "dec_num_layers": layer_count, "dec_num_heads": 4, "dec_dim_feedforward": 256}
        config |= {"attention_win": 100, "h_max": 56, "w_max": 312, "l_max": 3100, "vocab_size": len(CHARSET)}
        config |= dict.fromkeys(("dropout", "dec_att_dropout", "dec_res_dropout", "dec_pred_dropout"), 0)
        torch.manual_seed(0)
        self.encoder = encoder_namespace["FCN_Encoder"](config).eval()
        self.decoder = decoder_namespace["GlobalHTADecoder"](config | {"device": "cpu"}).eval()
        # Large query and key weights make attention sharp, so that an off-by-one window changes the output.
        for name, parameter in self.decoder.named_parameters():
            parameter.data += torch.randn_like(parameter) * (0.15 if "proj_q" in name or "proj_k" in name else 0.02)
        head_weight = self.decoder.end_conv.weight.data
        # The head's inputs come from a ReLU, so uncentered weights would favor one symbol.
        head_weight.sub_(head_weight.mean(1, keepdim=True)).mul_(5)
        self.decoder.end_conv.bias.data[-1] = -99  # The model never generates the end token.

    def save_checkpoint(self, path):
        """Save to `path` as upstream's multi-GPU training does, with `module.` prefixes, and return `path`."""
        modules = {"encoder": self.encoder, "decoder": self.decoder}
        state_dicts = {
            f"{module_name}_state_dict": {f"module.{name}": tensor for name, tensor in module.state_dict().items()}
            for module_name, module in modules.items()
        }
        torch.save(state_dicts | {"charset": CHARSET, "best": np.float64(0.05), "optimizer_state_dict": {}}, path)
        return path

    @torch.inference_mode()
    def generate_tokens(self, pixels):
        """Yield (token id, logprob) of greedy decoding without end, for `pixels` of shape [height, width, 3]."""
        features = self.encoder(torch.tensor(pixels).float().permute(2, 0, 1)[None])
        flat_features = self.decoder.features_updater.get_pos_features(features).flatten(2).permute(2, 0, 1)
        token_ids = torch.tensor([[len(CHARSET) + 1]])
        cache = None
        while True:
            size_args = [features.shape[2:]], [token_ids.shape[1]], features.shape
            _, logits, _, cache, _ = self.decoder(flat_features, token_ids, *size_args, cache=cache, num_pred=1)
            logprob, token_id = logits[0, :, -1].log_softmax(0).max(0)
            token_ids = torch.cat([token_ids, token_id.view(1, 1)], 1)
            yield int(token_id), float(logprob)
