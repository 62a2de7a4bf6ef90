DRAFT_KINDS = ["none", "right", "wrong", "garbage"]


def build_random_draft(rng, kind, target_token_ids, vocab_size):
    """Return up to 31 token ids. A "wrong" draft differs from `target_token_ids` in exactly one."""
    draft = [] if kind == "none" else target_token_ids[: rng.randint(1, 31)]
    if kind == "garbage":
        return [rng.randrange(vocab_size) for _ in draft]
    if kind == "wrong" and draft:
        index = rng.randrange(len(draft))
        draft[index] = (draft[index] + 1) % vocab_size
    return draft
