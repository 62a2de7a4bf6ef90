"""The CLI with a model that copies each page's text layer after a fixed latency, and logs every requested page."""

import asyncio
import os
import signal
import sys
from pathlib import Path

from longread.runtime import model_resolution
from longread_backends.models import load_processor
from longread_backends.models.checkpoint import resolve_checkpoint
from tests.support import GRANITE_MODEL_ID
from tests.support.scripted_backend import ScriptedBackend, transcribe_text_lines

CRASH_TRIGGER_TEXT = "This page kills the server"


class FixedLatencyCli:
    def __init__(self, log_directory, latency_seconds=0.05):
        self._log_path = log_directory / "pages.log"
        self._log_path.touch()
        self.program = sys.executable, "-m", __name__, str(self._log_path), str(latency_seconds)

    def read_requested_pages(self):
        return self._log_path.read_text().splitlines()


def main(log_path, latency_seconds, *arguments):
    async def generate_output(request):
        text = request.draft_text_layers[0][0].text
        with Path(log_path).open("a") as file:  # noqa: ASYNC230
            print(text, file=file)
        if text == CRASH_TRIGGER_TEXT:
            os.kill(os.getpid(), signal.SIGKILL)
        await asyncio.sleep(float(latency_seconds))
        return await transcribe_text_lines(request)

    model_resolution.find_model = lambda _: (
        ScriptedBackend(load_processor(resolve_checkpoint(GRANITE_MODEL_ID)), generate_output).model
    )
    from longread import cli

    return cli.main(arguments)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
