"""ibm-granite/granite-docling-258M: an Idefics3 model that converts one page to DocTags."""
