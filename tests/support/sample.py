"""A scripted Unlimited-OCR that transcribes each page from its text layer."""

from longread_backends.layout.text_lines import to_plain_text
from tests.support.scripted_backend import ScriptedBackend


def transcribe_text_layer(text_layer):
    return "\n".join(
        f"<|det|>text {[round(999 * edge) for edge in line.box]}<|/det|>{to_plain_text([line])}" for line in text_layer
    )


def create_transcribing_backend(processor, corrupt_output=lambda output: output):
    async def generate_output(request):
        marker = "<PAGE>" if len(request.draft_text_layers) > 1 else ""
        return corrupt_output(
            "\n".join(marker + transcribe_text_layer(text_layer) for text_layer in request.draft_text_layers)
        ), "stop"

    return ScriptedBackend(processor, generate_output)
