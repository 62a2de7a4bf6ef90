"""The thresholds that several heuristics share. One that a single module uses is defined in that module."""

# Two line heights or line pitches that differ by more than this factor are of different font sizes.
DISTINCT_SIZE_RATIO = 1.15
# Text above this ratio of its line's full size is ordinary text, and not a subscript or a superscript.
MAX_SCRIPT_SIZE_RATIO = 0.85
# A line is horizontal if the cosine of its angle to the x axis exceeds this, which allows about 8 degrees.
MIN_HORIZONTAL_COSINE = 0.99
# Large or bold text of more lines is a paragraph.
MAX_HEADING_LINE_COUNT = 3
# Of the rows above a table's first number, at most this many are its header.
MAX_HEADER_ROW_COUNT = 3
# This many words may be in no block, or in a block without a box, before that is an issue.
NEGLIGIBLE_WORD_COUNT = 3
# Beyond NEGLIGIBLE_WORD_COUNT, this ratio of a page's words may be in no block.
MAX_MISSED_WORD_RATIO = 0.02
# In page fractions. Text layer text whose center is this close to a block's box belongs to it, since boxes are inexact.
BLOCK_BOX_TOLERANCE = 0.006
# In fractions of the page height. Running headers and footers lie within it, at the top and at the bottom.
HEADER_FOOTER_MARGIN = 0.085
