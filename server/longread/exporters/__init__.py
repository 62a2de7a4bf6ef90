"""Export a document as Markdown, JSON, text, HTML or a searchable PDF."""
