"""Pre-training: a causal Transformer learns to predict the next event."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax.training.train_state import TrainState

from jaxdomain import storage, training
from jaxdomain.config.training import TrainConfig
from jaxdomain.data import PackedDataset
from jaxdomain.errors import InputError
from jaxdomain.models import DomainTransformerForCausalLM
from jaxdomain.saved import SavedConfig, SavedModel
from jaxdomain.tokenizer import DomainTokenizer
from jaxdomain.training.objectives import causal_lm_loss
from jaxdomain.windows import Windowing

STAGE = "pretrain"


def pretrain_domain_model(
    model: DomainTransformerForCausalLM,
    tokenizer: DomainTokenizer,
    dataset: PackedDataset,
    config: TrainConfig | None = None,
    *,
    eval_dataset: PackedDataset | None = None,
    state: TrainState | None = None,
    callback: Callable[[dict[str, Any]], bool | None] | None = None,
) -> training.Run:
    """Pre-trains on all devices, and returns the `state`, `params` and `history`.

    With `config.output_dir` it writes checkpoints, log.jsonl and the saved model `pretrained/` there, and resumes when
    it is called again.

    Args:
        model: Its `field_slots` are taken from the tokenizer, and its precision and remat from `config`.
        tokenizer: The one that made the dataset.
        dataset: From `prepare_clm_dataset`.
        config: By default `TrainConfig()`.
        eval_dataset: Other users' rows, on which the loss of each field is reported.
        state: An earlier run's, to go on from. The config's steps include those that it has taken.
        callback: Gets each log record, and may return True to stop.
    """
    config = config or TrainConfig()
    run, saved = fit(model, tokenizer, dataset, config, eval_dataset=eval_dataset, state=state, callback=callback)
    if config.output_dir is not None:
        training.hosts.on_first_host(functools.partial(saved.save, storage.as_path(config.output_dir) / "pretrained"))
    return run


def fit(
    model: DomainTransformerForCausalLM,
    tokenizer: DomainTokenizer,
    dataset: PackedDataset,
    config: TrainConfig,
    *,
    eval_dataset: PackedDataset | None = None,
    **options: Any,
) -> tuple[training.Run, SavedModel]:
    """The run, and its model ready to be saved. `options` are those of `training.train`."""
    model, facts = configure(model, tokenizer, config, dataset.block_size), dataset.facts
    if facts.fingerprint["tokenizer"] != tokenizer.fingerprint():
        raise InputError("The dataset was made by another tokenizer. Make it again with this one.")
    shape = SavedConfig(
        transformer=model.config, windowing=Windowing(max_length=dataset.block_size), parsing=facts.parsing
    )
    saved = SavedModel(shape, tokenizer, statistics={"profile": facts.profile.model_dump()}, seen=facts.seen)
    run = training.train(
        model.apply,
        init_params(model, config.seed),
        dataset,
        config,
        loss_fn=causal_lm_loss(tokenizer),
        stage=STAGE,
        eval_rows=eval_dataset,
        keep_best=config.early_stopping_patience is not None,
        fingerprint=facts.fingerprint | {"model": model.config.model_dump(exclude={"attention"})},
        attachments=saved.files(),
        flops_per_row=model.config.flops_per_position * dataset.block_size,
        facts={"block_size": dataset.block_size, "fill": f"{dataset.plan.fill:.1%}"},
        **options,
    )
    return run, saved.trained(run.params, run.history, run.best_step if config.early_stopping_patience else None)


def configure(model: Any, tokenizer: DomainTokenizer, config: TrainConfig, length: int) -> Any:
    """The model with the tokenizer's slots, the rows' length as its context, and the config's precision and remat."""
    if model.config.vocab_size != tokenizer.vocab_size:
        raise InputError(
            f"The model's vocab_size is {model.config.vocab_size}, but the tokenizer's is {tokenizer.vocab_size}. "
            "Build its config with vocab_size=tokenizer.vocab_size."
        )
    return model.clone(
        config=model.config.replace(field_slots=tokenizer.field_slots, context=length),
        dtype=training.activation_dtype(config.precision),
        remat=model.remat or config.gradient_checkpointing,
    )


def init_params(model: DomainTransformerForCausalLM, seed: int) -> dict[str, Any]:
    """Initial weights, which depend on the seed and the shape alone."""
    plain = model.clone(config=model.config.replace(attention="xla"))
    ids = jax.numpy.ones((1, 1, sum(model.config.field_slots)), int)
    return jax.device_get(jax.jit(lambda key: plain.init(key, ids)["params"])(jax.random.key(seed)))
