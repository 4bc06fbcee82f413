"""The model's presets and constants. Like the Transformer and the step, they can be imported without pydantic."""

from typing import Any, Literal

Preset = Literal["tiny", "small", "24m", "330m", "24m-wide", "330m-wide"]
Positions = Literal["rope", "none"]
Attention = Literal["auto", "xla", "blocks", "splash", "cudnn"]

ROPE_THETA = 10_000.0
NORM_EPSILON = 1e-6
CONTENT_EPSILON = 1e-8
"""It is added to the squared length of an event's content, which is 0 for padding."""
GATE_SPEED = 5.0
"""A gate of the head is the exponential of this times its weight, so that it learns faster than other weights."""
EXPERTS = ("features", "joint", "linear")
"""The kinds of members in a head over anchors. There are `num_members` of the first two, and one of the last."""
MAX_DEVIATION = 6.0
"""The head clips a standardised embedding at this many standard deviations."""
USER_SCALE = 0.2
"""The scale at which the user's vectors enter the head, before their gate."""
MAX_SOFTMAX = 1024
"""A field with up to this many tokens is predicted by a softmax. A larger one is ranked against other events."""
MAX_UNITS = 48
"""A number that is `per` a category is tallied for this many of its commonest units."""
NUM_OTHERS = 128
"""Events that `next_event` ranks the true one against."""
LEFT_OUT = -30.0
"""The score of one that is left out. It counts for nothing, but leaves a sum of only such scores finite."""
SELF_NORMALISING = 0.1
"""The weight of the penalty that keeps the ranking's scores near log-probabilities."""
POPULARITY_SPEED = 10
"""The factor of the weights that say how common each value is, so that they learn faster than others."""
POPULARITY_WEIGHT = 0.01
"""The weight of the loss that they learn from."""
RAREST = 0.1
"""No value counts as rarer than this times its field's mean, so that one which nobody has is odd too."""
# The read-out's time scales before training, as shares of a long history.
MEAN_SCALES = (0.02, 0.1, 1.0)
DURATION_SCALES = (1e-4, 1e-2)
COUNT_SCALES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0)

SHAPES: dict[Preset, dict[str, Any]] = {
    "tiny": dict(num_layers=2, num_heads=2, hidden_size=64, mlp_size=192, context=128),
    "small": dict(num_layers=6, num_heads=4, hidden_size=256, mlp_size=768, context=512),
    "24m": dict(num_layers=24, num_heads=16, hidden_size=256, mlp_size=896, context=2048),
    "330m": dict(num_layers=24, num_heads=16, hidden_size=1024, mlp_size=3072, context=2048),
    # Of like sizes, with heads of 128, which fill an accelerator's matrix unit.
    "24m-wide": dict(num_layers=8, num_heads=4, hidden_size=512, mlp_size=1280, context=2048),
    "330m-wide": dict(num_layers=24, num_heads=8, hidden_size=1024, mlp_size=3072, context=2048),
}


def flops_per_position(
    num_layers: int, hidden_size: int, mlp_size: int, context: int, vocab_size: int, frozen: bool = False
) -> int:
    """Of a forward and a backward pass: 6 for each weight, or 4 if `frozen`, and attention over half the context."""
    weights = num_layers * (4 * hidden_size**2 + 3 * hidden_size * mlp_size) + hidden_size * vocab_size
    return (4 if frozen else 6) * weights + 6 * num_layers * hidden_size * context
