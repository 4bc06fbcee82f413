"""Fields to token ids."""

from jaxdomain.tokenizer.encoders import MISSING, UNSEEN, Pieces
from jaxdomain.tokenizer.tokenizer import SPECIAL_TOKENS, TOKENIZER_FILE, DomainTokenizer

__all__ = ["MISSING", "SPECIAL_TOKENS", "TOKENIZER_FILE", "UNSEEN", "DomainTokenizer", "Pieces"]
