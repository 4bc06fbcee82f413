"""`init_from`: the models of an earlier run, as the start of a new one."""

import dataclasses
import logging
from typing import Self

import numpy as np

from jaxdomain import storage
from jaxdomain.batch import UNSEEN
from jaxdomain.config.questions import UNNAMED, question_folder
from jaxdomain.errors import InputError
from jaxdomain.saved import KIND, Params, SavedModel, flatten, unflatten
from jaxdomain.storage.runs import MODEL, PRETRAINED
from jaxdomain.tokenizer import DomainTokenizer

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class EarlierRun:
    """The models that a run continues, and the first weights that each of its stages takes from them.

    Attributes:
        pretrained: If there is no pre-trained model, the fine-tuned one stands in for it.
        tuned: The fine-tuned model, if there is one.
        digest: Of both, as they were sealed.
    """

    pretrained: SavedModel
    tuned: SavedModel | None
    digest: str

    @classmethod
    def load(cls, path: str, question: str = UNNAMED) -> Self:
        """Reads one saved model, or a run's pre-trained model and any that answers the question of this name."""
        folder = storage.as_path(path)
        candidates = [folder, folder / PRETRAINED, question_folder(folder, question) / MODEL]
        places = [place for place in candidates if (place / storage.MANIFEST).exists()]
        if not places:
            raise InputError(f"init_from is {path}, which holds no finished model. Name an earlier run's output.")
        models = [SavedModel.load(place) for place in places]
        contents = [storage.read_manifest(place, KIND)["facts"]["content"] for place in places]
        tuned = models[-1] if models[-1].config.head else None
        return cls(models[0], tuned, storage.digest(contents))

    def for_pretraining(self, fresh: Params, tokenizer: DomainTokenizer) -> Params:
        """Returns the pre-trained weights, and the `fresh` ones of any objective that the earlier run lacked."""
        known = self.pretrained.params | {"transformer": _with_new_tokens(self.pretrained, tokenizer)}
        return {name: known.get(name, weights) for name, weights in fresh.items()}

    def with_tuning(self, transformer: Params, tokenizer: DomainTokenizer) -> Params:
        """Adds to newly pre-trained weights what fine-tuning changed before (Ilharco et al., 2023: task arithmetic)."""
        before = flatten(_with_new_tokens(self.pretrained, tokenizer))
        after = flatten(_with_new_tokens(self.tuned or self.pretrained, tokenizer))
        return unflatten({name: x + (after[name] - before[name]) for name, x in flatten(transformer).items()})

    def head_for(self, new: SavedModel) -> Params | None:
        """Returns the earlier head, if it suits the new model. A new category starts as its feature's unseen one."""
        if self.tuned is None:
            return None
        needs = _needs_of_head(self.tuned)
        if changed := [name for name, value in _needs_of_head(new).items() if value != needs[name]]:
            logger.warning("The head starts anew, since the earlier model has other %s.", " and ".join(changed))
            return None
        assert self.tuned.featurizer is not None and new.featurizer is not None
        head = self.tuned.params["head"]
        if not new.featurizer.cardinalities:
            return head
        ends = np.cumsum(self.tuned.featurizer.cardinalities)
        tables = np.split(head["categories"]["embedding"], ends[:-1])
        grown = [_grown(table, size) for table, size in zip(tables, new.featurizer.cardinalities, strict=True)]
        return head | {"categories": {"embedding": np.vstack(grown)}}


def _with_new_tokens(saved: SavedModel, tokenizer: DomainTokenizer) -> Params:
    """The Transformer's weights. A new token starts as its field's unseen one, so every event is read as it was."""
    transformer = saved.params["transformer"]
    table = transformer["embed"]["embedding"]
    stand_ins = tokenizer.stand_ins[len(saved.tokenizer.added) :]
    return transformer | {"embed": {"embedding": np.vstack([table, table[stand_ins]])}}


def _grown(table: np.ndarray, size: int) -> np.ndarray:
    """One feature's embeddings, filled up to `size` with copies of the unseen category's."""
    return np.vstack([table, np.tile(table[UNSEEN], (size - len(table), 1))])


def _needs_of_head(saved: SavedModel) -> dict[str, object]:
    """What two models must share for one's head to serve the other, under the words that the warning uses."""
    featurizer, config = saved.featurizer, saved.config
    assert featurizer is not None and config.target is not None and config.head is not None
    return {
        "kinds of labels": config.target.task,
        "classes": config.target.classes,
        "features": (featurizer.numeric_names, featurizer.categorical_names),
        "sizes": config.head.model_dump(exclude={"dropout", "feature_dropout"}),
    }
