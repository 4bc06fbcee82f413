"""Pre-training: a causal Transformer learns from histories alone."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any, Self, cast

from etils import epath
from flax.training.train_state import TrainState

from jaxdomain import storage, training
from jaxdomain.config.model import describe, nearest_preset
from jaxdomain.config.presets import Preset
from jaxdomain.config.recipe import Recipe
from jaxdomain.config.stages import ObjectivesConfig, PretrainConfig, shortened
from jaxdomain.config.training import TrainConfig
from jaxdomain.converting import export_to_torch
from jaxdomain.data import Corpus, PackedDataset
from jaxdomain.data.prepared import Others
from jaxdomain.drift import monitoring
from jaxdomain.errors import InputError, RunError
from jaxdomain.export import check_access
from jaxdomain.models import DomainTransformerForCausalLM
from jaxdomain.objectives.causal import causal_lm_loss
from jaxdomain.objectives.objective import Objective, Observed
from jaxdomain.objectives.pretraining import PretrainingModel, make_objectives, objective_loss
from jaxdomain.objectives.rows import ObjectiveRows
from jaxdomain.record import Defaults
from jaxdomain.rows.anchors import Timeline
from jaxdomain.rows.windows import Windowing
from jaxdomain.saved import Params, SavedConfig, SavedModel, Seen
from jaxdomain.scoring.jax_backend import JaxBackend
from jaxdomain.scoring.scorer import Scorer
from jaxdomain.storage.runs import PRETRAINED
from jaxdomain.tables import hash_ids
from jaxdomain.tokenizer import DomainTokenizer
from jaxdomain.training.chained import Chained
from jaxdomain.training.devices import AXIS
from jaxdomain.workflows.datasets import pack
from jaxdomain.workflows.earlier import Earlier
from jaxdomain.workflows.inputs import NO_OBJECTIVE, Setup
from jaxdomain.workflows.stage import ModelRun, Stage, configure, init_params, output_defaults

logger = logging.getLogger(__name__)

STAGE = "pretrain"

Built = tuple[Stage, Callable[[PackedDataset], training.Rows]]
"""The stage, and how to make its kind of rows."""


def pretrain_domain_model(
    model: DomainTransformerForCausalLM,
    tokenizer: DomainTokenizer,
    dataset: PackedDataset,
    config: TrainConfig | None = None,
    *,
    eval_dataset: PackedDataset | None = None,
    state: TrainState | None = None,
    callback: Callable[[dict[str, Any]], bool | None] | None = None,
    objectives: Mapping[str, Objective] = {},
) -> ModelRun:
    """Pre-trains on all devices, and returns the `state`, `params`, `history` and a `scorer`.

    With `config.output_dir` it writes checkpoints, log.jsonl and the saved model `pretrained/` there, and resumes when
    it is called again.

    Args:
        model: Its `field_slots` are taken from the tokenizer, and its precision and remat from `config`.
        tokenizer: The one that made the dataset.
        dataset: From `prepare_clm_dataset`.
        config: By default `PretrainConfig()`, which means what it does in `run`, with the preset nearest in size. A
            plain `TrainConfig` is taken as it is.
        eval_dataset: Other users' rows, on which the loss of each field is reported, in place of `eval_share`.
        state: An earlier run's, to go on from. The config's steps include those that it has taken.
        callback: Gets each log record, and may return True to stop.
        objectives: Your own by their names, beside those of `config.objectives`. The model needs an `anchoring`.
    """
    if not isinstance(model, DomainTransformerForCausalLM):
        raise InputError(
            "`model` must be a DomainTransformerForCausalLM. Give a sequence model of your own to its config, as in "
            "`DomainTransformerConfig.from_preset(..., backbone=module)`, or train any model with `train_step`."
        )
    config = config or PretrainConfig()
    if isinstance(config, PretrainConfig):
        check_upload(config, model.config.backbone)
    if dataset.corpus.tokenizer.fingerprint() != tokenizer.fingerprint():
        raise InputError("The dataset was made by another tokenizer. Make it again with this one.")
    defaults = output_defaults(config.output_dir)
    model, config = model.clone(config=model.config.under(defaults)), config.under(defaults)
    preset = nearest_preset(model.config, defaults) if Recipe().under(defaults).in_python else None
    pretraining = Pretraining(model, dataset, config, preset, defaults, eval_dataset, objectives=objectives)
    run, saved = pretraining.run(state=state, callback=callback)
    if config.output_dir is not None:
        folder = storage.as_path(config.output_dir)
        training.hosts.on_first_host(functools.partial(saved.save, folder / PRETRAINED))
        if isinstance(config, PretrainConfig):
            training.hosts.on_first_host(functools.partial(upload_once, config, folder, saved.digest()))
    return ModelRun(**vars(run), scorer=Scorer(saved, JaxBackend.of(saved)))


def check_upload(config: PretrainConfig, backbone: Any) -> None:
    """Refuses, before any training, an upload that could not be made."""
    if config.hub_model_id is not None and backbone is not None:
        raise InputError("A model with a backbone has no PyTorch export to upload. Leave out pretrain.hub_model_id.")
    if config.hub_model_id is not None and config.output_dir is None:
        raise InputError("hub_model_id needs an output_dir, so that a failed upload loses nothing.")


def upload_once(config: PretrainConfig, folder: epath.Path, content: str, *, is_last: bool = False) -> None:
    """Exports and uploads a run's pre-trained model, if the config asks for that and this content has not gone yet.

    A failure is only a warning, so that it holds up no later work, unless this `is_last`.
    """
    receipt, text = folder / "uploaded.txt", f"{config.hub_model_id} {content}\n"
    if config.hub_model_id is None or (receipt.exists() and receipt.read_text() == text):
        return
    hub: dict[str, Any] = config.model_dump(include={"hub_model_id", "hub_private"})
    try:
        logger.info(export_to_torch(folder / PRETRAINED, folder / f"{PRETRAINED}-export", **hub))
    except (InputError, RunError) as error:
        if is_last:
            raise
        logger.warning("%s\nThe run goes on. Running it again repeats only the upload.", error)
        return
    with storage.write_file(receipt) as file:
        file.write_text(text, encoding="utf-8")


class Pretraining:
    """One pre-training. Given a preset, a `PretrainConfig` takes its values, and holds out its share of users."""

    def __init__(
        self,
        model: DomainTransformerForCausalLM,
        dataset: PackedDataset,
        config: TrainConfig,
        preset: Preset | None,
        defaults: Defaults | None,
        eval_rows: PackedDataset | None = None,
        others: Others[Corpus] | None = None,
        objectives: Mapping[str, Objective] = {},
        earlier: Earlier | None = None,
        share: float = 1,
    ) -> None:
        self.dataset, self.defaults, self.others, self.earlier = dataset, defaults, others, earlier
        self.objectives = objectives
        self.model = configure(model, dataset.corpus, config, dataset.block_size)
        if preset is not None and isinstance(config, PretrainConfig) and eval_rows is None:
            dataset, eval_rows = dataset.split(config.eval_share)
        weights = config.objectives if isinstance(config, PretrainConfig) else ObjectivesConfig().under(defaults)
        build = self._plain if self.model.config.anchoring is None else self._anchored
        self.stage, rows_of = build(dataset, weights, config)
        self.eval_rows = None if eval_rows is None else rows_of(eval_rows)
        self.fill = cast(PackedDataset | ObjectiveRows, self.stage.rows).plan.fill
        if others is not None:

            def load(number: int) -> training.Rows:
                packed = PackedDataset(others.load(number), dataset.block_size)
                return rows_of(packed) if packed.num_events else ()

            sizes = [others.sizes[0] * dataset.num_events // self.dataset.num_events, *others.sizes[1:]]
            self.stage = dataclasses.replace(self.stage, rows=Chained(self.stage.rows, sizes, load))
        if preset is not None and isinstance(config, PretrainConfig):
            sized = config.sized(preset, len(self.stage.rows), defaults, self.model.config.row_cost)
            self.stage = dataclasses.replace(self.stage, config=shortened(sized, config, len(self.stage.rows), share))

    @classmethod
    def of_run(cls, setup: Setup, corpus: Corpus, others: Others[Corpus] | None = None) -> Self:
        shape = setup.transformer(corpus.tokenizer.vocab_size, corpus.tokenizer.field_slots)
        model = DomainTransformerForCausalLM(shape)
        config = setup.config.pretrain.replace(output_dir=setup.config.output)
        return cls(
            model,
            pack(corpus, shape.context),
            config,
            setup.preset,
            setup.defaults,
            others=others,
            objectives=setup.objectives,
            earlier=setup.earlier,
            share=setup.share,
        )

    def run(self, seen: Seen | None = None, **options: Any) -> tuple[training.Run, SavedModel]:
        """The run, and its model ready to be saved. `seen` is that of all partitions; `options` are `train`'s."""
        if isinstance(config := self.stage.config, PretrainConfig) and config.hub_model_id is not None:
            check = functools.partial(check_access, config.hub_model_id, private=config.hub_private)
            training.hosts.on_first_host(check)
        corpus, shape, saved = self.dataset.corpus, self.model.config, self._untrained(seen)
        keep_best = self.stage.config.early_stopping_patience is not None
        run = self.stage.train(
            fingerprint={
                "events": corpus.log.fingerprint(),
                "held-out cutoffs": corpus.holdout.fingerprint(),
                "tokenizer": corpus.tokenizer.fingerprint(),
                "model": shape.stored(exclude={"attention"}),
                **({"all partitions": self.others.fingerprint} if self.others else {}),
                **({"objectives": saved.statistics["objectives"]} if self.objectives else {}),
            },
            eval_rows=self.eval_rows,
            keep_best=keep_best,
            attachments=saved.files(),
            flops_per_row=shape.flops_per_position * shape.context,
            facts={"block_size": shape.context, "fill": f"{self.fill:.1%}", "layout": saved.layout},
            **options,
        )
        return run, saved.trained(run.params, run.history, run.best_step if keep_best else None)

    def _plain(self, train: PackedDataset, weights: ObjectivesConfig, config: TrainConfig) -> Built:
        model, others = self.model, weights.model_dump(exclude={"next_event"}, exclude_unset=True)
        if self.objectives or any(others.values()) or not weights.next_event:
            raise InputError(
                "A plain language model (`model.layout: flat` or `model.readout: last`) learns `next_event` alone. "
                "Remove the other objectives from pretrain.objectives."
            )
        loss_fn = causal_lm_loss(train.corpus.tokenizer)
        stage = Stage(STAGE, model.apply, lambda: self._weights(model, config.seed), train, loss_fn, config)
        return stage, lambda dataset: dataset

    def _anchored(self, train: PackedDataset, weights: ObjectivesConfig, config: TrainConfig) -> Built:
        shape = self.model.config
        assert shape.anchoring is not None
        objectives = make_objectives(
            shape.anchoring, weights, AXIS if config.parallelism == "pmap" else None, self.objectives
        )
        if not objectives:
            raise InputError(NO_OBJECTIVE)
        model = PretrainingModel(shape, objectives, self.model.dtype, self.model.remat)

        def pack_rows(dataset: PackedDataset) -> ObjectiveRows:
            assert shape.anchoring is not None
            timeline = Timeline(dataset.histories, shape.anchoring, shape.context)
            return ObjectiveRows.pack(
                Observed.of(timeline, dataset.corpus.holdout, dataset.users), objectives, config.seed
            )

        rows = pack_rows(train)
        stage = Stage(
            STAGE, model.apply, lambda: self._weights(model, config.seed, rows[0]), rows, objective_loss, config
        )
        return stage, pack_rows

    def _weights(self, model: Any, seed: int, *row: Any) -> tuple[Params, None]:
        fresh = init_params(model, seed, *row)
        return self.earlier.for_pretraining(fresh, self.dataset.corpus.tokenizer) if self.earlier else fresh, None

    def _untrained(self, seen: Seen | None) -> SavedModel:
        corpus, users, shape = self.dataset.corpus, self.dataset.users, self.model.config
        log, histories, windowing = corpus.log, corpus.histories, Windowing(max_length=shape.context)
        config = SavedConfig(transformer=shape, windowing=windowing, parsing=log.parsing, zoned=log.zoned)
        config = config.replace(labels=config.labels.under(self.defaults))
        profile = monitoring.profile_log(log, corpus.holdout, corpus.tokenizer)
        lasts = histories.times[histories.offsets[users] + self.dataset.counts - 1]
        seen = (seen or Seen(hash_ids(log.users[users]), lasts)).merge(
            self.earlier.pretrained.seen if self.earlier else None
        )
        statistics = {"profile": profile.stored()} | (self.earlier.pretrained.handed_on() if self.earlier else {})
        if self.objectives:
            statistics["objectives"] = {name: describe(each) for name, each in self.objectives.items()}
        return SavedModel(config, corpus.tokenizer, statistics=statistics, seen=seen, dimensions=log.dimensions)
