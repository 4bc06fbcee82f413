"""The shapes of the Transformer and of the head."""

import dataclasses
import functools
import math
import re
from collections.abc import Mapping, Set
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import NonNegativeInt, PositiveInt

from jaxdomain.config.anchoring import Anchoring, ModelKind, Plain
from jaxdomain.config.durations import Span, microseconds
from jaxdomain.config.presets import (
    SHAPES,
    Attention,
    Positions,
    Preset,
    flops_per_position,
)
from jaxdomain.config.recipe import DEFAULT_RECIPE, Recipe
from jaxdomain.config.tokenizer import Layout
from jaxdomain.errors import InputError
from jaxdomain.record import Record

Rate = Annotated[float, pydantic.Field(ge=0, lt=1)]

MAY_DIFFER = {
    "context",
    "dropout",
    "embedding_dropout",
    "attention",
}  # from the pre-trained model that a run starts from


class DomainTransformerConfig(Record):
    """The shape of a Transformer that is laid out as a Llama.

    >>> DomainTransformerConfig.from_preset("24m", vocab_size=5000, positions="none").num_layers
    24
    """

    vocab_size: PositiveInt
    num_layers: PositiveInt
    num_heads: PositiveInt
    hidden_size: PositiveInt
    mlp_size: PositiveInt
    context: PositiveInt
    """Positions in a row."""
    field_slots: tuple[PositiveInt, ...] = (1,)
    """How many slots of a position each field takes: the tokenizer's `field_slots`."""
    positions: Positions = "rope"
    dropout: Rate = 0.0
    embedding_dropout: Rate | None = None
    """On the default model's input embeddings. By default it is `dropout`."""
    attention: Attention = "auto"
    anchoring: Anchoring | None = None
    """With it, the model has event vectors, visits and the read-out. Without, it is a plain language model."""
    backbone: Any = None
    """A Flax module to take the place of the layers: see `models.backbones`. Only its description is ever stored."""

    @pydantic.field_serializer("backbone")
    def _describe_backbone(self, backbone: Any) -> str | None:
        return describe(backbone)

    @classmethod
    def from_preset(cls, preset: str, *, vocab_size: int, **changes: Any) -> Self:
        """One of `tiny`, `small`, `24m`, `330m`, `24m-wide` and `330m-wide`, with any key changed."""
        if preset not in SHAPES:
            raise InputError(f"There is no preset '{preset}'. Choose one of: {', '.join(SHAPES)}.")
        return cls(vocab_size=vocab_size, **SHAPES[preset] | changes)

    @property
    def input_dropout(self) -> float:
        """The rate of dropout on the default model's input embeddings."""
        return self.dropout if self.embedding_dropout is None else self.embedding_dropout

    @property
    def kind(self) -> ModelKind:
        """What sets the default model and a plain language model apart. Ask this, not whether there is `anchoring`."""
        return self.anchoring or Plain()

    @property
    def default_kind(self) -> Anchoring:
        """The `anchoring`, for code that a plain language model never reaches."""
        assert self.anchoring is not None, "only the default model gets here"
        return self.anchoring

    @property
    def row_cost(self) -> float:
        """The time that a row takes, against one without visits. An event costs about a third of one layer."""
        return 1 + (self.kind.visit_size - 1) / (3 * self.num_layers)

    @property
    def embedding_size(self) -> int:
        """The width of what `embed` gives."""
        return self.kind.embedding_size(self.hidden_size)

    @property
    def flops_per_position(self) -> int:
        """The work of a forward and a backward pass through the layers and the logits."""
        num_logits = self.kind.num_logits(self.vocab_size)
        return flops_per_position(self.num_layers, self.hidden_size, self.mlp_size, self.context, num_logits)

    @pydantic.model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.hidden_size % (2 * self.num_heads):
            raise ValueError(
                f"hidden_size ({self.hidden_size}) must be a multiple of twice num_heads ({self.num_heads})"
            )
        return self


def describe(module: Any) -> str | None:
    """A module's class and its attributes, such as `GRU(size=64)`."""
    if module is None or isinstance(module, str):
        return module
    if not dataclasses.is_dataclass(module) or isinstance(module, type):
        raise InputError(f"{_show(module)} is not an instance of a Flax module. Give `Module()`, not `Module`.")
    keys = (field.name for field in dataclasses.fields(module) if field.name not in ("parent", "name", "anchoring"))
    shown = (f"{key}={_show(value)}" for key in keys if (value := getattr(module, key)) is not None)
    return f"{type(module).__name__}({', '.join(shown)})"


def _show(value: Any) -> str:
    """The same in every process, which a plain `repr` is not."""
    match value:
        case tuple() | list():
            return f"({', '.join(map(_show, value))})"
        case Set():
            return _show(sorted(value, key=_show))
        case Mapping():
            return _show(list(value.items()))
        case functools.partial():
            return _show((value.func, *value.args, *value.keywords.items()))
        case object(__name__=name):
            return str(name)
        case object(tolist=tolist):
            return _show(tolist())
    return str(describe(value)) if dataclasses.is_dataclass(value) else re.sub(r" at 0x\w+", "", repr(value))


def nearest_preset(shape: DomainTransformerConfig, recipe: Recipe) -> Preset:
    """Returns the preset that is nearest to this shape in size, and then in its number of heads."""
    size = shape.num_layers * shape.hidden_size**2

    def distance(name: Preset) -> tuple[float, int]:
        preset = recipe.shapes[name]
        ratio = preset["num_layers"] * preset["hidden_size"] ** 2 / size
        return abs(math.log(ratio)), abs(preset["num_heads"] - shape.num_heads)

    return min(recipe.shapes, key=distance)


class HeadConfig(Record):
    """The part of the model that fuses the user embedding with tabular features."""

    num_members: PositiveInt = 8
    """Heads in the ensemble. They share one pass of the Transformer."""
    plr_size: PositiveInt = 4
    """The width of a feature's embedding."""
    plr_frequencies: PositiveInt = 4
    """Learned frequencies for each numeric feature."""
    cross_layers: NonNegativeInt = 1
    """DCNv2's cross layers."""
    cross_rank: PositiveInt = 16
    """The rank of a cross layer's matrix."""
    deep_sizes: tuple[PositiveInt, ...] = pydantic.Field(default=(32,), min_length=1)
    """The widths of DCNv2's deep net."""
    mlp_size: PositiveInt = 32
    """The width of the layer that joins both sides."""
    dropout: Rate = 0.1
    """On hidden layers."""
    feature_dropout: Rate = 0.4
    """The share of features that is hidden from each training example. Unless it is set, less with many examples."""

    def sizes(self, kind: ModelKind) -> list[int]:
        """How many members each of the model's experts has."""
        return [1 if expert == "linear" else self.num_members for expert in kind.experts]


class ModelConfig(Record):
    """A run's Transformer: a preset, and any part of its shape that should differ."""

    preset: Preset = "tiny"
    """`tiny` suits a laptop and `small` one accelerator; `24m` and `330m` are the paper's; `-wide` has wider heads."""
    layout: Literal["auto", "visit", "event", "flat"] = "auto"
    """A position is a `visit`, an `event` or, in the paper's `flat`, a token. `auto` picks one of the first two."""
    visit: Span | None = None
    """How long a visit is, such as 1d or 1h. By default it follows from the log."""
    readout: Literal["anchor", "last"] = "anchor"
    """`last` is a plain language model that is read at its last position, as a `flat` one always is."""
    positions: Positions = "rope"
    """Rotary position embeddings, or none at all (NoPE)."""
    context: Annotated[int, pydantic.Field(ge=2)] | None = None
    """Positions in a row."""
    num_layers: PositiveInt | None = None
    """Transformer layers."""
    num_heads: PositiveInt | None = None
    """Attention heads."""
    hidden_size: PositiveInt | None = None
    """The model's width."""
    mlp_size: PositiveInt | None = None
    """The width inside a layer's MLP."""
    dropout: Rate = 0.0
    """On what each layer adds to the residual stream."""
    embedding_dropout: Rate | None = None
    """On the embeddings of each event, by default `dropout`. Fine-tuning may have its own. A plain model has none."""
    attention: Attention = "auto"
    """The kernel. `auto` is `blocks` on a CPU, `splash` on a TPU and `cudnn` on a GPU, with `xla` to fall back on."""

    @property
    def token_layout(self) -> Layout:
        """The tokenizer's. Visits are pooled from the event layout."""
        return "flat" if self.layout == "flat" else "event"

    @property
    def kind(self) -> ModelKind:
        """The kind of model that these keys choose, before it is fitted to a log."""
        return self.anchoring or Plain()

    @property
    def anchoring(self) -> Anchoring | None:
        if self.layout == "flat" or self.readout == "last":
            return None
        if self.layout == "event" or self.visit is not None:
            return Anchoring(visit=microseconds(self.visit))
        return Anchoring(visit="always" if self.layout == "visit" else "auto")

    def to_transformer(
        self, vocab_size: int, field_slots: tuple[int, ...] = (1,), recipe: Recipe = DEFAULT_RECIPE
    ) -> DomainTransformerConfig:
        """Returns the preset's shape, with the keys that differ from it."""
        shapes = SHAPES | recipe.shapes  # the preset may be newer than the run's recipe
        changes = self.model_dump(include=set(DomainTransformerConfig.model_fields), exclude_none=True)
        shape = shapes[self.preset] | changes
        anchoring = self.anchoring and self.anchoring.replace(**recipe.anchoring)
        return DomainTransformerConfig(anchoring=anchoring, vocab_size=vocab_size, field_slots=field_slots, **shape)

    @pydantic.model_validator(mode="after")
    def _check_shape(self) -> Self:
        if self.visit is not None and self.layout in ("event", "flat"):
            raise ValueError(f"the {self.layout} layout has no visits; remove `visit`, or set `layout: visit`")
        if self.readout == "last" and (self.layout == "visit" or self.visit is not None):
            raise ValueError("visits need `readout: anchor`")
        self.to_transformer(vocab_size=1)
        return self
