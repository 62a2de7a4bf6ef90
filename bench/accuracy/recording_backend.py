"""A disk cache for model outputs, so that both variants share first attempts and an interrupted run can resume."""

import hashlib
import pickle
from dataclasses import replace

from longread_backends.sampling.output_state import OutputState


class RecordingBackend:
    """Wraps `backend`, and caches each request's chunks as a pickle in `cache_directory`."""

    def __init__(self, backend, processor, cache_directory):
        self.start = backend.start
        self.describe_device = backend.describe_device
        self.aclose = backend.aclose
        self._backend = backend
        self._processor = processor
        self._cache_directory = cache_directory
        cache_directory.mkdir(parents=True, exist_ok=True)

    async def generate(self, request):
        """Yield the cached chunks for `request`, generating them first on a cache miss.

        Decoding is greedy, so the output of the same request without token bans is reused if it violates none.
        """
        unbanned_request = replace(request, sampling_params=replace(request.sampling_params, token_bans=()))
        chunks = self._load_cached_chunks(unbanned_request)
        if not chunks or self._has_banned_token(request, chunks):
            chunks = self._load_cached_chunks(request)
        if not chunks:
            chunks = [chunk async for chunk in self._backend.generate(request)]
            self._get_cache_path(request).write_bytes(pickle.dumps(chunks))
        for chunk in chunks:
            yield chunk

    def _has_banned_token(self, request, chunks):
        """Return whether `chunks` has a token at a position where `request` bans it."""
        output_state = OutputState(self._processor.tokenizer, self._processor.markup, request)
        for token_id in (token_id for chunk in chunks for token_id in chunk.token_ids):
            if token_id in output_state.get_banned_token_ids():
                return True
            output_state.append_token(token_id)
        return False

    def _load_cached_chunks(self, request):
        cache_path = self._get_cache_path(request)
        return pickle.loads(cache_path.read_bytes()) if cache_path.exists() else None

    def _get_cache_path(self, request):
        """Return a path named by the SHA-256 of the request's prompt, `max_tokens`, token bans and pixels."""
        key = request.prompt_token_ids, request.sampling_params.max_tokens, request.sampling_params.token_bans
        digest = hashlib.sha256(repr(key).encode())
        for image in request.images:
            digest.update(image.tobytes())
        return self._cache_directory / digest.hexdigest()
