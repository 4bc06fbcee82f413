"""A first look at a log: the config that `init` proposes for it, and the tokens that `tokenize` shows."""

from jaxdomain.drafting.config_text import propose_config
from jaxdomain.drafting.proposal import Proposal, propose_schema

__all__ = ["Proposal", "propose_config", "propose_schema"]
