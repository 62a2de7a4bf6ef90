"""Prefix caching: requests share the KV blocks of a prompt up to its last image token, which is most of its cost."""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from longread_backends.embedded.kv_blocks import KVBlockPool, count_kv_blocks
from longread_backends.protocol.generation import GenerationRequest


class PrefixKey(NamedTuple):
    """Identifies a prompt prefix by its length and the SHA-256 of its cache salt, token ids and images."""

    token_count: int
    digest: bytes


def compute_prefix_key(request: GenerationRequest, image_token_id: int) -> PrefixKey | None:
    """Return the key of the prompt up to its last `image_token_id`, or None without one or without `use_prefix_cache`.

    All images have the same placeholder ids, so the pixels are hashed too. The image shapes identify the image mode.
    """
    cacheable_ids = request.prompt_token_ids[:-1]  # The last token is always computed, for its logits.
    if not request.use_prefix_cache or image_token_id not in cacheable_ids:
        return None
    token_count = len(cacheable_ids) - cacheable_ids[::-1].index(image_token_id)
    image_shapes = [image.shape for image in request.images]
    hasher = hashlib.sha256(repr((request.cache_salt, cacheable_ids[:token_count], image_shapes)).encode())
    for image in request.images:
        hasher.update(np.ascontiguousarray(image).data)
    return PrefixKey(token_count, hasher.digest())


@dataclass
class SharedPrefix:
    """The KV blocks of one cached prefix, and the number of running requests that reference them."""

    key: PrefixKey
    block_ids: list[int]
    ref_count: int = 0
    is_computed: bool = False  # All of its KV has been written.


class PrefixCache:
    """Reference-counted prefixes. An unreferenced one stays cached for later requests until evicted, in LRU order."""

    def __init__(self, block_pool: KVBlockPool) -> None:
        self._block_pool = block_pool
        self._referenced_prefixes: dict[PrefixKey, SharedPrefix] = {}
        self._evictable_prefixes: dict[PrefixKey, SharedPrefix] = {}  # Least recently released first.
        self.evictable_block_count = 0

    def acquire_prefix(self, key: PrefixKey, max_evictable_blocks: int) -> SharedPrefix:
        """Add a reference to the prefix for `key` and return it, allocating its blocks on a cache miss.

        Other unreferenced prefixes are first evicted down to `max_evictable_blocks`.
        """
        if prefix := self._evictable_prefixes.pop(key, None):
            self.evictable_block_count -= len(prefix.block_ids)
        self.evict_prefixes(max_evictable_blocks)
        prefix = (
            prefix
            or self._referenced_prefixes.get(key)
            or SharedPrefix(key, self._block_pool.allocate_blocks(count_kv_blocks(key.token_count)))
        )
        self._referenced_prefixes[key] = prefix
        prefix.ref_count += 1
        return prefix

    def release_prefix(self, prefix: SharedPrefix) -> None:
        """Drop a reference to `prefix`. After the last, it becomes evictable, or is freed if its KV is incomplete."""
        prefix.ref_count -= 1
        if prefix.ref_count:
            return
        del self._referenced_prefixes[prefix.key]
        if prefix.is_computed:
            self._evictable_prefixes[prefix.key] = prefix
            self.evictable_block_count += len(prefix.block_ids)
        else:
            self._block_pool.free_blocks(prefix.block_ids)

    def evict_prefixes(self, max_evictable_blocks: int) -> None:
        """Free unreferenced prefixes in LRU order until they occupy at most `max_evictable_blocks`."""
        while self.evictable_block_count > max_evictable_blocks:
            prefix = self._evictable_prefixes.pop(next(iter(self._evictable_prefixes)))
            self.evictable_block_count -= len(prefix.block_ids)
            self._block_pool.free_blocks(prefix.block_ids)
