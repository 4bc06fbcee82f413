from .batch import Features, FinetuneBatch, PretrainBatch, Tokens
from .config.labels import LabelsConfig
from .config.model import Anchoring, DomainTransformerConfig, HeadConfig
from .config.run import RunConfig
from .config.stages import FinetuneConfig, PretrainConfig
from .config.tables import Parsing
from .config.tokenizer import TokenizerConfig
from .config.training import TrainConfig
from .converting import export_to_torch, import_from_torch
from .errors import InputError, Interrupted, RunError
from .evaluation.compare import compare
from .judging.backtest import backtest
from .labels import read_examples
from .models import PLR, CrossLayer, DCNv2, DomainTransformerForCausalLM, JointFusionModel
from .objectives.causal import causal_lm_loss
from .objectives.label import label_loss
from .objectives.objective import Objective
from .research import losses
from .research.client import Datum, TrainingClient
from .research.supervised import evaluate, fine_tune
from .schema import Schema
from .scoring.loading import load
from .scoring.questions import Questions
from .scoring.scorer import Scorer
from .tables import read_events
from .tokenizer import DomainTokenizer
from .training import (
    apply_gradients,
    compute_gradients,
    create_state,
    eval_step,
    load_params,
    make_optimizer,
    save_params,
    train_step,
)
from .workflows.datasets import prepare_clm_dataset, prepare_finetune_dataset
from .workflows.pipeline import finetuning, pretraining, run
from .workflows.stage import Stage
from .workflows.stepwise import finetune_domain_model, pretrain_domain_model

__all__ = [
    "PLR",
    "Anchoring",
    "CrossLayer",
    "DCNv2",
    "Datum",
    "DomainTokenizer",
    "DomainTransformerConfig",
    "DomainTransformerForCausalLM",
    "Features",
    "FinetuneBatch",
    "FinetuneConfig",
    "HeadConfig",
    "InputError",
    "Interrupted",
    "JointFusionModel",
    "LabelsConfig",
    "Objective",
    "Parsing",
    "PretrainBatch",
    "PretrainConfig",
    "Questions",
    "RunConfig",
    "RunError",
    "Schema",
    "Scorer",
    "Stage",
    "TokenizerConfig",
    "Tokens",
    "TrainConfig",
    "TrainingClient",
    "apply_gradients",
    "backtest",
    "causal_lm_loss",
    "compare",
    "compute_gradients",
    "create_state",
    "eval_step",
    "evaluate",
    "export_to_torch",
    "fine_tune",
    "finetune_domain_model",
    "finetuning",
    "import_from_torch",
    "label_loss",
    "load",
    "load_params",
    "losses",
    "make_optimizer",
    "prepare_clm_dataset",
    "prepare_finetune_dataset",
    "pretrain_domain_model",
    "pretraining",
    "read_events",
    "read_examples",
    "run",
    "save_params",
    "train_step",
]
