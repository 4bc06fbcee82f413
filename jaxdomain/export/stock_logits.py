"""Runs an export's Transformer as stock transformers loads it, to check what that makes of the files."""

import pathlib

import numpy as np
import torch
import transformers

from jaxdomain.batch import Tokens
from jaxdomain.export.modules import FieldEmbedding


def stock_logits(folder: pathlib.Path, tokens: Tokens) -> np.ndarray:
    """float [B, T, V], for packed rows."""
    stock = _load_quietly(folder)
    fields = FieldEmbedding(stock.get_input_embeddings().weight, stock.config.field_slots)
    input_ids, positions = torch.tensor(tokens.input_ids).long(), torch.tensor(tokens.positions).long()
    with torch.no_grad():
        return stock(inputs_embeds=fields(input_ids), position_ids=positions, use_cache=False).logits.numpy()


def _load_quietly(folder: pathlib.Path) -> transformers.PreTrainedModel:
    """Without a progress bar. `disable_progress_bar` would also change the Hub's, which a caller may have set."""
    set_hook = transformers.utils.logging.set_tqdm_hook
    previous = set_hook(lambda bar, arguments, options: bar(*arguments, **options | {"disable": True}))
    try:
        return transformers.AutoModelForCausalLM.from_pretrained(folder, local_files_only=True)
    finally:
        set_hook(previous)
