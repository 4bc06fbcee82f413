"""A first look at a log: the config that `init` proposes for it, and the tokens that `tokenize` shows."""

from jaxdomain.drafting.draft import propose_config
from jaxdomain.drafting.hints import Hints

__all__ = ["Hints", "propose_config"]
