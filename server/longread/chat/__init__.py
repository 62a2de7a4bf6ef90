"""Chat completions: client-supplied prompts, whose output is returned without parsing or validation."""
