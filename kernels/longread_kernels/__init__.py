"""Reference sliding window attention (R-SWA) and the other performance-critical operators.

Operators take and return tensors. The caller owns all memory, including the KV cache.
"""
