"""`init_from`: the models of an earlier run, as the start of a new one."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Self

import numpy as np

from jaxdomain import storage
from jaxdomain.batch import UNSEEN
from jaxdomain.errors import InputError
from jaxdomain.saved import Params, SavedModel, flatten, unflatten
from jaxdomain.storage.runs import MODEL, PRETRAINED
from jaxdomain.tokenizer import DomainTokenizer

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Earlier:
    """Without a pre-trained model of its own, the fine-tuned one stands for both."""

    pretrained: SavedModel
    tuned: SavedModel | None
    digest: str

    @classmethod
    def load(cls, path: str) -> Self:
        """From a run's folder, or one saved model."""
        folder = storage.as_path(path)
        places = [
            place for place in (folder, folder / PRETRAINED, folder / MODEL) if (place / storage.MANIFEST).exists()
        ]
        if not (models := list(map(SavedModel.load, places))):
            raise InputError(f"init_from is {path}, which holds no finished model. Name an earlier run's output.")
        digest = storage.digest([storage.read_manifest(place, "saved model")["facts"]["content"] for place in places])
        return cls(models[0], models[-1] if models[-1].config.head else None, digest)

    def for_pretraining(self, fresh: Params, tokenizer: DomainTokenizer) -> Params:
        """Its weights, and the `fresh` ones of any objective that it lacked."""
        old = self.pretrained.params | {"transformer": _grown(self.pretrained, tokenizer)}
        return {name: old.get(name, weights) for name, weights in fresh.items()}

    def with_tuning(self, transformer: Params, tokenizer: DomainTokenizer) -> Params:
        """Newly pre-trained weights, plus what fine-tuning changed before (Ilharco et al., 2023: task arithmetic)."""
        before, after = (flatten(_grown(each, tokenizer)) for each in (self.pretrained, self.tuned or self.pretrained))
        return unflatten({name: x + (after[name] - before[name]) for name, x in flatten(transformer).items()})

    def head_for(self, new: SavedModel) -> Params | None:
        """Its head, if that suits the new model. A new category starts as the unseen one."""
        if self.tuned is None:
            return None
        if changed := [name for name, value in _needs(new).items() if value != _needs(self.tuned)[name]]:
            logger.warning("The head starts anew, since the earlier model has other %s.", " and ".join(changed))
            return None
        assert self.tuned.featurizer is not None and new.featurizer is not None
        head, old, sizes = self.tuned.params["head"], self.tuned.featurizer.cardinalities, new.featurizer.cardinalities
        if not sizes:
            return head
        tables = np.split(head["categories"]["embedding"], np.cumsum(old)[:-1])
        rows = (
            np.vstack([table, table[[UNSEEN] * (size - len(table))]]) for table, size in zip(tables, sizes, strict=True)
        )
        return head | {"categories": {"embedding": np.vstack(list(rows))}}


def _grown(saved: SavedModel, tokenizer: DomainTokenizer) -> Params:
    """A new token starts as its field's unseen one, so the model reads every event as it did."""
    table = (transformer := saved.params["transformer"])["embed"]["embedding"]
    added = table[tokenizer.stand_ins[len(saved.tokenizer.added) :]]
    return transformer | {"embed": {"embedding": np.vstack([table, added])}}


def _needs(saved: SavedModel) -> Mapping[str, object]:
    featurizer, target, head = saved.featurizer, saved.config.target, saved.config.head
    assert featurizer is not None and target is not None and head is not None
    return {
        "classes": (target.task, target.classes),
        "features": (featurizer.numeric_names, featurizer.categorical_names),
        "sizes": head.model_dump(exclude={"dropout", "feature_dropout"}),
    }
