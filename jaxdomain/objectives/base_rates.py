"""How common each value of the small parts is. Pre-training starts from these rates, and weighs its losses by them."""

import numpy as np
from jaxtyping import Float

from jaxdomain.config.anchoring import GAP_PART
from jaxdomain.objectives.observed import Observed

_SAMPLE_EVENTS = 200_000


def base_rates(observed: Observed) -> list[Float[np.ndarray, " size"]]:
    """For each of the `Anchoring.small_parts`, the share of a sample of events that has each of its ids."""
    timeline, anchoring = observed.timeline, observed.timeline.anchoring
    entries = observed.draw(np.random.default_rng(0), _SAMPLE_EVENTS).entries
    opens_visit = timeline.first_entry(timeline.position(entries)) == entries

    rates = []
    for number in anchoring.small_parts:
        part = anchoring.parts[number]
        counted = entries[opens_visit] if number == GAP_PART else entries  # a visit has only the gap before it
        ids = timeline.histories.tokens[counted, anchoring.slot(number)].astype(int) - part.start
        counts = np.bincount(ids.clip(0), minlength=part.size)[: part.size] + 0.5
        rates.append(counts / counts.sum())
    return rates


def base_losses(observed: Observed) -> tuple[float, ...]:
    """Each small part's loss under a guess that knows only its base rates, rounded so that machines agree on it."""
    return tuple(round(float(-rates @ np.log(rates)), 2) for rates in base_rates(observed))


def base_logits(observed: Observed) -> Float[np.ndarray, " W"]:
    """The logits of that guess, one part after another. They are 0 for a part whose values are equally common."""
    return np.concatenate([np.log(rates * len(rates)) for rates in base_rates(observed)], dtype=np.float32)
