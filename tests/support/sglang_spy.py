"""`sglang.launch_server` with an instrumented rswa backend. Its child processes import this module too.

It logs the state of SGLang's own allocator and batches at each step. Since nothing can predict random weights, a text
layer that holds a JSON list of token ids is the source of correct, wrong and empty drafts.
"""

import json
import os
import random
import runpy

from sglang.srt.managers.scheduler import Scheduler

from longread_backends.spec_decode import proposer_registry
from tests.support.drafts import DRAFT_KINDS, build_random_draft

original_proposer_class = proposer_registry.DraftProposer
original_get_next_batch = Scheduler.get_next_batch_to_run


class ScriptedDraftProposer:
    def __init__(self, target_token_ids):
        self._remaining_token_ids = target_token_ids
        self._rng = random.Random(0)

    def append_tokens(self, token_ids):
        del self._remaining_token_ids[: len(token_ids)]

    def propose_draft(self, draft_costs):
        return build_random_draft(
            self._rng, self._rng.choice([*DRAFT_KINDS, "right"]), self._remaining_token_ids, vocab_size=256
        )


def create_draft_proposer(tokenizer, markup, text_layers, predicted_token_ids):
    text = "".join(line.text for text_layer in text_layers for line in text_layer)
    return (
        ScriptedDraftProposer(json.loads(text))
        if text.startswith("[")
        else original_proposer_class(tokenizer, markup, text_layers, predicted_token_ids)
    )


def count_used_slots(scheduler):
    """Return the number of KV slots that are neither free nor evictable."""
    free_slots = scheduler.token_to_kv_pool_allocator.free_pages.tolist()
    assert len(set(free_slots)) == len(free_slots), "A slot was freed twice."
    return scheduler.max_total_num_tokens - len(free_slots) - scheduler.tree_cache.evictable_size()


def get_and_log_next_batch(self, running_batch, last_batch):
    known_requests = {*running_batch.reqs, *(last_batch.reqs if last_batch else ()), *filter(None, [self.chunked_req])}
    known_requests |= {req for batch, _ in getattr(self, "result_queue", ()) for req in batch.reqs}
    holders = [
        (req.payload.prompt_length, req.payload.draft_text_layers is not None)
        for req in known_requests
        if req.kv.holds_kv
    ]
    entry = {"between": count_used_slots(self), "holders": holders, "decoding": 0, "chunks": []}
    plan = original_get_next_batch(self, running_batch, last_batch)
    if (batch := plan.batch_to_run) and batch.forward_mode.is_decode():
        entry |= {"decoding": len(batch.reqs), "during": count_used_slots(self)}
    elif batch:
        entry["chunks"] = [
            {
                "prompt": r.payload.prompt_length,
                "start": r.prefix_len,
                "stop": r.extend_end,
                "first": r not in known_requests,
            }
            for r in batch.reqs
        ]
    if batch or entry != getattr(self, "last_entry", None):
        self.last_entry = entry
        with open(os.environ["SPY_LOG"], "a") as log:  # noqa: PTH123
            print(json.dumps(entry), file=log)
    return plan


proposer_registry.DraftProposer = create_draft_proposer
Scheduler.get_next_batch_to_run = get_and_log_next_batch

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
