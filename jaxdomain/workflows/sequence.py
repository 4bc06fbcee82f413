"""Trains the stages of a fine-tuning in turn: the head alone, and then the whole model."""

import dataclasses
import logging

from jaxdomain import training
from jaxdomain.saved import SavedModel
from jaxdomain.training.log import LogRecord
from jaxdomain.workflows.finetuning import Finetuning, FinetuningStage
from jaxdomain.workflows.head import HeadStage
from jaxdomain.workflows.joint import JointStage

logger = logging.getLogger(__name__)


def reach_last_stage(
    tuning: Finetuning, restarts: bool = False, head: HeadStage | None = None, ends_with_head: bool = False
) -> tuple[FinetuningStage, list[LogRecord]]:
    """The stage that ends the fine-tuning, and the log of the head's steps, which are taken here if they come first."""
    head = head or HeadStage(tuning, tuning.head_config or tuning.config)
    if tuning.config.mode == "frozen" or ends_with_head:
        return head, []
    if tuning.head_config is None:
        return JointStage(tuning, head.params["head"]), []
    run = head.train(restarts)
    return JointStage(tuning, run.params["head"]), run.history


def finetune(
    tuning: Finetuning, restarts: bool = False, head: HeadStage | None = None, ends_with_head: bool = False
) -> tuple[training.Run, SavedModel]:
    """The run of both stages and its model.

    Args:
        tuning: The model, its examples and its settings.
        restarts: Whether a changed stage starts anew, and is not refused.
        head: The first stage, if it is not the usual one.
        ends_with_head: Leaves the joint steps out.
    """
    if not len(tuning.validation):
        logger.warning("There are no valid examples, so the last step is kept, not the best.")
    stage, history = reach_last_stage(tuning, restarts, head, ends_with_head)
    run = stage.train(restarts)
    saved = tuning.validation.with_profile(stage.model_of(run))
    return dataclasses.replace(run, history=history + run.history, params=saved.params), saved
