"""The external model package. It is separate because SGLang imports every module in that package."""
