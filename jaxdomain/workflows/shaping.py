"""Fits a model's shape to its data, and draws its first weights."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jaxdomain import training
from jaxdomain.config.model import DomainTransformerConfig
from jaxdomain.config.training import TrainConfig
from jaxdomain.data import Corpus
from jaxdomain.errors import InputError
from jaxdomain.models import DomainTransformerForCausalLM, JointFusionModel
from jaxdomain.models.backbones import check_backbone
from jaxdomain.models.fusion import network_of
from jaxdomain.saved import Params
from jaxdomain.workflows.kinds import fitted_anchoring

Model = TypeVar("Model", DomainTransformerForCausalLM, JointFusionModel)


def configure(model: Model, corpus: Corpus, config: TrainConfig, length: int) -> Model:
    """The model fitted to the corpus, with the rows' length as its context, and the config's precision and remat."""
    tokenizer = corpus.tokenizer
    if model.config.vocab_size != tokenizer.vocab_size:
        raise InputError(
            f"The model's vocab_size is {model.config.vocab_size}, but the tokenizer's is {tokenizer.vocab_size}. "
            "Build its config with vocab_size=tokenizer.vocab_size."
        )
    anchoring = fitted_anchoring(model.config, corpus, length)
    if model.config.backbone is not None:
        check_backbone(model.config.backbone, model.config.hidden_size, length)
    return model.clone(
        config=model.config.replace(field_slots=tokenizer.field_slots, context=length, anchoring=anchoring),
        dtype=training.activation_dtype(config.precision),
        remat=model.remat or config.gradient_checkpointing,
    )


def init_params(model: Any, seed: int, *row: Any) -> Params:
    """Initial weights, which depend on the seed and the shape alone. `row` is the inputs, without a batch axis."""
    plain = model.clone(config=model.config.replace(attention="xla"))
    blank = np.ones((model.config.context, sum(model.config.field_slots)), np.int32)
    inputs = jax.tree.map(lambda x: x[None], row or (blank,))
    return draw(plain.init, seed, *inputs)["params"]


def init_transformer(shape: DomainTransformerConfig, seed: int, row: Any, anchors: Any) -> Params:
    """The Transformer's weights where nothing is pre-trained. The row and its anchors have no batch axis."""
    transformer = network_of(shape).transformer(shape.replace(attention="xla"))
    inputs = jax.tree.map(lambda x: x[None], (row, anchors))
    # Not by `draw`, which rounds differently: checkpoints hold a digest of these weights.
    return jax.device_get(jax.jit(transformer.initial_weights)(jax.random.key(seed), *inputs))


def draw(init: Callable[..., Any], seed: int, *inputs: Any) -> Params:
    """Runs a module's `init`. It runs once, and optimizing it would take a CPU far longer than running it."""
    key = jax.random.key(seed)
    if isinstance(key, jax.core.Tracer):  # only the shapes are wanted
        return init(key, *inputs)
    program = jax.jit(init, compiler_options={"xla_backend_optimization_level": 0})
    return jax.device_get(program(key, *inputs))
