"""Sends a run's pre-trained model to the Hugging Face Hub, if its config asks for that."""

import logging
from typing import Any

from etils import epath

from jaxdomain import storage
from jaxdomain.config.stages import PretrainConfig
from jaxdomain.converting import export_to_torch
from jaxdomain.errors import InputError, RunError
from jaxdomain.storage.runs import PRETRAINED

logger = logging.getLogger(__name__)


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
