from . import hosts
from .batches import Arrays, BatchedRows, Rows
from .cache import enable_compilation_cache
from .checkpoints import read_checkpoint
from .compiled import trace_step
from .devices import map_rows
from .driver import Callback
from .log import read_log
from .loop import Run, train
from .optimizer import make_optimizer
from .options import Adaptation, Evaluation, Job
from .params import load_params, save_params
from .resume import set_aside
from .state import ScaledTrainState, activation_dtype, create_state
from .step import LossFn, Totals, apply_gradients, compute_gradients, eval_step, train_step

__all__ = [
    "Adaptation",
    "Arrays",
    "BatchedRows",
    "Callback",
    "Evaluation",
    "Job",
    "LossFn",
    "Rows",
    "Run",
    "ScaledTrainState",
    "Totals",
    "activation_dtype",
    "apply_gradients",
    "compute_gradients",
    "create_state",
    "enable_compilation_cache",
    "eval_step",
    "hosts",
    "load_params",
    "make_optimizer",
    "map_rows",
    "read_checkpoint",
    "read_log",
    "save_params",
    "set_aside",
    "trace_step",
    "train",
    "train_step",
]
