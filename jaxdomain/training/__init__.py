"""One pure step and one loop, for any Flax module, loss and rows."""

from jaxdomain.training import hosts, losses
from jaxdomain.training.batches import Arrays, Rows
from jaxdomain.training.cache import enable_compilation_cache
from jaxdomain.training.checkpoints import read_checkpoint
from jaxdomain.training.compiled import lower_step
from jaxdomain.training.devices import map_rows, to_host
from jaxdomain.training.log import read_log
from jaxdomain.training.loop import Run, train
from jaxdomain.training.optimizer import make_optimizer, make_schedule
from jaxdomain.training.params import load_params, save_params
from jaxdomain.training.resume import set_aside
from jaxdomain.training.state import ScaledTrainState, activation_dtype, create_state
from jaxdomain.training.step import LossFn, Totals, apply_gradients, compute_gradients, eval_step, train_step
from jaxdomain.training.supervised import evaluate, fine_tune

__all__ = [
    "Arrays",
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
    "evaluate",
    "fine_tune",
    "hosts",
    "load_params",
    "losses",
    "lower_step",
    "make_optimizer",
    "make_schedule",
    "map_rows",
    "read_checkpoint",
    "read_log",
    "save_params",
    "set_aside",
    "to_host",
    "train",
    "train_step",
]
