"""Questions that have the same examples share the embeddings that the pre-trained Transformer makes of them."""

import functools
import io
import logging
from typing import Any

import jax
import numpy as np
import polars as pl
from etils import epath

from jaxdomain import storage
from jaxdomain.config.stages import FinetuneConfig
from jaxdomain.data.prepared import Folder
from jaxdomain.provenance import as_stored
from jaxdomain.rows.windows import WindowRows
from jaxdomain.saved import weights_digest
from jaxdomain.tables.log import checksum
from jaxdomain.workflows.finetuning import Finetuning
from jaxdomain.workflows.head import HeadStage

logger = logging.getLogger(__name__)

_KIND, _FILE = "folder of embeddings", "embeddings.npy"


class SharingHeadStage(HeadStage):
    """The head's steps, with the first partition's embeddings kept in a folder for the next question.

    Args:
        folder: It is for one set of examples, whatever their labels are.
    """

    def __init__(self, tuning: Finetuning, config: FinetuneConfig, folder: epath.Path) -> None:
        super().__init__(tuning, config)
        self.folder = folder

    def embed(self, windows: WindowRows, devices: Any = None) -> np.ndarray:
        # Several hosts embed together, and all would have to agree on what is there.
        if devices is not None or jax.process_count() > 1:
            return super().embed(windows, devices)
        seen = windows.windows.starts, windows.windows.stops, windows.cutoffs
        path = self.folder / storage.digest([self._encoder, [checksum(pl.Series(each)) for each in seen]])
        if storage.kind_of(path):
            embeddings = np.load(io.BytesIO(Folder.open(path, _KIND).read(_FILE)))
            logger.info("%s: takes embeddings of %d examples that were made before.", self.name, len(embeddings))
            return embeddings
        embeddings = super().embed(windows)
        with storage.write_folder(path, _KIND) as draft:
            np.save(draft / _FILE, embeddings)
        return embeddings

    @functools.cached_property
    def _encoder(self) -> list[Any]:
        """All that decides an embedding, beside the events."""
        model = self.tuning.model
        return [weights_digest(self.transformer), as_stored(model.config), np.dtype(model.dtype).name]
