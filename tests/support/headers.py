"""The block header variants that upstream's Unlimited-OCR parser accepts."""

BLOCK_HEADER_TEMPLATES = [
    "<|det|>{label} [1, {top}, 30, 40]<|/det|>",
    "<|det|> {label}  [ 1,{top}, 30, 40 ] <|/det|>",
    "<|det|>{label}[1, {top}, 30, 40]<|/det|>",
    "<|ref|>{label}<|/ref|><|det|>[[1, {top}, 30, 40]]<|/det|>",
]
