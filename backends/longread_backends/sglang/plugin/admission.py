"""Admission by peak KV usage: a request reserves its prompt and one window, regardless of its output length."""

from sglang.srt.managers.schedule_policy import AddReqResult, PrefillAdder

from longread_backends.sglang.plugin.request import RswaRequest


class RswaPrefillAdder(PrefillAdder):
    """Builds a prefill batch, and admits a request only if the KV pool can still hold its `max_slot_count`."""

    new_chunked_req: RswaRequest | None

    def add_one_req(self, req: RswaRequest, has_chunked_req: bool, truncation_align_size: int | None) -> AddReqResult:
        """Add the first chunk of `req`, unless its reservation does not fit or it would be a second chunked request."""
        with self._lock_node(req.last_node):  # The cached prefix that it would use no longer counts as evictable.
            if self._get_running_request_total_token_offset(req) > self.rem_total_tokens:
                return AddReqResult.NO_TOKEN
            if not self._select_next_chunk(req):
                if has_chunked_req or self.new_chunked_req:
                    return AddReqResult.OTHER
                self.new_chunked_req = req
            req.lock = self.tree_cache.lock(req.last_node)
        self._add_chunk_to_batch(req, req.prefix_len)
        self._account_prefill_cache_admission(req, req.prefix_len)
        return self.budget_state()

    def add_chunked_req(self, req: RswaRequest) -> RswaRequest | None:
        """Add the next chunk of an admitted `req`. Return `req` if more chunks remain, else None."""
        is_last_chunk = self._select_next_chunk(req)
        self._add_chunk_to_batch(req, 0)
        return None if is_last_chunk else req

    def _get_running_request_total_token_offset(self, req: RswaRequest) -> int:
        """Return the number of KV slots that `req` has reserved and not yet allocated."""
        return req.max_slot_count - req.allocated_slot_count

    def _select_next_chunk(self, req: RswaRequest) -> bool:
        """Set `req.extend_end` within the remaining budgets, and return whether that chunk is the last.

        A chunk of replayed output can exceed the request's reservation, so it is limited to the unreserved slots.
        """
        fill_length = len(req.full_untruncated_fill_ids)
        req.extend_end = min(fill_length, req.prefix_len + min(self.rem_chunk_tokens, self.rem_total_tokens))
        return bool(req.extend_end == fill_length)

    def _add_chunk_to_batch(self, req: RswaRequest, cached_token_count: int) -> None:
        """Append `req` to the batch, and deduct its chunk and the rest of its reservation from the budgets."""
        future_slot_count = max(0, self._get_running_request_total_token_offset(req) - req.extend_len)
        self.can_run_list.append(req)
        # SGLang adds `page_size` slots for alignment, which a page size of 1 does not need.
        self._update_prefill_budget(
            cached_token_count, req.extend_len, future_slot_count - self.page_size, req.retracted_stain
        )
