"""Pre-training for a log in which users keep taking new items from a large catalogue, as of books or films.

Such a log has few events for each item's embedding, so the usual settings learn it by heart within a few epochs.
"""

import numpy as np

from jaxdomain.batch import FIRST_VALUE
from jaxdomain.config.anchoring import Anchoring
from jaxdomain.config.model import DomainTransformerConfig
from jaxdomain.config.recipe import Discovery
from jaxdomain.data import Corpus


def shaped_for_discovery(shape: DomainTransformerConfig, corpus: Corpus, recipe: Discovery) -> DomainTransformerConfig:
    """A new default model's shape, which is changed only if the corpus is of this kind."""
    anchoring = shape.default_kind
    described = corpus.tokenizer.describe(anchoring)
    part = _item_part(described, corpus, recipe.max_repeats)
    if part is None:
        return shape
    events_per_item = len(corpus.histories.times) // described.parts[part].size
    dropout = np.interp(events_per_item, recipe.events_per_item, recipe.dropouts)
    anchoring = anchoring.replace(item_part=part, **recipe.anchoring)
    if anchoring.visit == "auto":  # pooling would lose the order of a sitting, which says most about the next item
        anchoring = anchoring.replace(visit=0)
    return shape.replace(anchoring=anchoring, dropout=float(dropout))


def _item_part(anchoring: Anchoring, corpus: Corpus, max_repeats: float) -> int | None:
    """The part of the largest category field, if it is too large for a softmax and users seldom repeat its values."""
    histories, part = corpus.histories, anchoring.largest_category
    if part is None:
        return None
    ids = histories.tokens[histories.ends - 1, anchoring.slot(part)]
    users = np.repeat(np.arange(histories.num_users), np.diff(histories.offsets))
    pairs = (users * corpus.tokenizer.vocab_size + ids)[ids >= anchoring.parts[part].start + FIRST_VALUE]
    return part if len(np.unique(pairs)) >= (1 - max_repeats) * len(pairs) else None
