"""mPLUG-DocOwl2: multi-page question answering, with 325 image tokens per page."""
