"""KOSMOS-2.5 and KOSMOS-2.5-chat: line-level OCR with boxes, Markdown, and question answering on one page."""
