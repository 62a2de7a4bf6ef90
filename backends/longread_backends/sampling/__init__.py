"""Per-request output state: stop conditions, token bans, repetition detection and detokenization. No torch."""
