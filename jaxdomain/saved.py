"""The saved model: a sealed folder of data, with no code and no paths.

manifest.json           the format version, a checksum of each other file, and how well the model did in its run's test
model.json              the shapes, the windows, the task and how the input files were spelled
domain_tokenizer.json
features.json           the feature transforms, for a fine-tuned model
statistics.json         what the input looked like in training, and how well the model did on valid
seen.json, seen.safetensors     the record of what it has learned from, by hashed ids
catalogue.safetensors   for a pre-trained model, how common each category's values are, and what goes with them
joined-N.parquet        the keys and the used columns of each joined table; of a personal one, only the columns' names
weights.safetensors
"""

import dataclasses
import hashlib
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import safetensors.numpy

from jaxdomain import storage
from jaxdomain.catalogue.stock import CATALOGUE_FILE, Catalogue
from jaxdomain.config.labels import LabelsConfig
from jaxdomain.config.model import DomainTransformerConfig, HeadConfig, describe
from jaxdomain.config.presets import EXPERTS
from jaxdomain.config.tables import Parsing
from jaxdomain.errors import DamagedError, InputError
from jaxdomain.features import Featurizer
from jaxdomain.features.plan import duration
from jaxdomain.ingest.joins import Dimension
from jaxdomain.record import Record
from jaxdomain.rows.windows import Windowing
from jaxdomain.seen import Seen
from jaxdomain.tables.partitioning import write_block
from jaxdomain.tables.personal import names_users
from jaxdomain.tables.sources import tables_of
from jaxdomain.tables.stored import joined_file, read_dimensions
from jaxdomain.tasks import Task
from jaxdomain.tokenizer import TOKENIZER_FILE, DomainTokenizer

KIND = "saved model"
WEIGHTS_FILE = "weights.safetensors"
_WHERE_FROM = ("step", "share")  # weights are those of a step, or lie a share of the way to it
TESTED = "tested"
"""The statistic of the model's test. A run learns it after the model is sealed, and so adds it to the manifest."""

Params = dict[str, Any]


class SavedConfig(Record):
    """The content of model.json. The keys from `head` on are those of a fine-tuned model."""

    transformer: DomainTransformerConfig
    windowing: Windowing
    parsing: Parsing = Parsing()
    zoned: bool = False
    """Whether the log's times had a zone, so that its calendar parts are those of UTC."""
    labels: LabelsConfig = LabelsConfig()
    """Only the keys that say how to read a table of examples."""
    head: HeadConfig | None = None
    target: Task | None = None
    votes: dict[str, float] | None = None
    """Of the kinds of members in a head over anchors. Without them all kinds count alike."""
    level: float = 1.0
    """The factor on the members' mean that makes the scores of a total add up."""

    @property
    def member_shares(self) -> np.ndarray:
        """Each member's share of the prediction. The shares add up to the `level`."""
        assert self.head is not None
        sizes = self.head.sizes(self.transformer.kind)
        votes = np.ones(len(sizes)) if self.votes is None else np.array([self.votes[name] for name in EXPERTS])
        return self.level * np.repeat(votes / votes.sum() / sizes, sizes)


@dataclasses.dataclass(frozen=True, repr=False)
class SavedModel:
    """A pre-trained or fine-tuned model in memory. `params` has `transformer` and, if fine-tuned, `head`."""

    config: SavedConfig
    tokenizer: DomainTokenizer
    params: Params = dataclasses.field(default_factory=dict)
    featurizer: Featurizer | None = None
    statistics: dict[str, Any] = dataclasses.field(default_factory=dict)
    seen: Seen = dataclasses.field(default_factory=Seen)
    dimensions: Sequence[Dimension] = ()
    catalogue: Catalogue | None = None

    @property
    def layout(self) -> str:
        """What a position holds, in words."""
        visit = self.config.transformer.kind.visit_length
        return f"visits of {duration(visit)}" if visit else self.tokenizer.layout

    @property
    def columns(self) -> dict[str, str]:
        """The names that the columns of labels, splits and weights had in training, where not the default ones."""
        return self.statistics.get("columns", {})

    def with_backbone(self, backbone: Any, source: object) -> Self:
        """With the module that its weights are for, if that is not ours. No code is ever stored."""
        shape = self.config.transformer
        if (stored := describe(shape.backbone)) != describe(backbone):
            remedy = f"Give that module in Python, as in `backbone={stored}`" if stored else "Leave `backbone` out"
            raise InputError(f"The backbone of {source} is {stored or 'the Transformer'}. {remedy}.")
        return dataclasses.replace(self, config=self.config.replace(transformer=shape.replace(backbone=backbone)))

    def without_metrics(self) -> Self:
        """For weights that have moved since they were evaluated."""
        statistics = {name: value for name, value in self.statistics.items() if name not in ("metrics", TESTED)}
        return dataclasses.replace(self, statistics=statistics)

    def without_forecast(self) -> Self:
        """For weights that were trained without the objective `forecast`, whose head no longer fits them."""
        params = {name: part for name, part in self.params.items() if name != "objectives_forecast"}
        return dataclasses.replace(self, params=params)

    def trained(self, params: Params, history: Sequence[Mapping[str, Any]], step: int | None = None) -> Self:
        """With these weights, and the evaluation of the step that they are from, by default the last."""
        record = next(record for record in reversed(history) if step in (None, record["step"]))
        metrics = {name: value for name, value in record.items() if name in _WHERE_FROM or name.startswith("eval_")}
        # A checkpoint may lie between evaluations, and then has the votes and the level of the last one.
        earlier = [each for each in history if each["step"] <= record["step"]]
        votes = {name: each[f"vote/{name}"] for each in earlier for name in EXPERTS if f"vote/{name}" in each}
        level = next((each["level"] for each in reversed(earlier) if "level" in each), 1.0)
        config = self.config.replace(votes=votes or None, level=level)
        return dataclasses.replace(
            self, config=config, params=params, statistics=self.statistics | {"metrics": metrics}
        )

    def files(self) -> dict[str, bytes]:
        """Every file but the weights. A checkpoint and an export keep these too."""
        files = {
            "model.json": self.config.to_json(indent=1).encode(),
            TOKENIZER_FILE: self.tokenizer.to_json().encode(),
            "statistics.json": json.dumps(self.statistics).encode(),
        }
        if self.featurizer is not None:
            files["features.json"] = self.featurizer.to_json().encode()
        if self.catalogue is not None:
            files[CATALOGUE_FILE] = self.catalogue.to_bytes()
        files |= self.seen.files()
        for number, dimension in enumerate(self.stored_dimensions()):
            buffer = io.BytesIO()
            write_block(dimension.frame.rechunk(), buffer)
            files[joined_file(number)] = buffer.getvalue()
        return files

    def stored_dimensions(self) -> Iterator[Dimension]:
        """Each joined table as it may be stored: without its rows, if they tell of single users."""
        dimensions = iter(self.dimensions)
        num_users = self.statistics.get("profile", {}).get("num_users", 0)
        for _, schema, parsing in tables_of(self.tokenizer.schema, self.config.parsing):
            for join in parsing.join:
                dimension = next(dimensions)
                is_personal = join.personal
                if is_personal is None:  # with no events to tell by, a row for every other user is sign enough
                    is_personal = names_users(join, dimension, schema.user) or 2 * len(dimension.frame) >= num_users
                yield Dimension(dimension.frame.clear(), dimension.title) if is_personal else dimension

    @classmethod
    def from_files(cls, files: Mapping[str, bytes], params: Params) -> Self:
        """Reads what `files` gave."""
        config = SavedConfig.from_json(files["model.json"])
        return cls(
            config=config,
            tokenizer=DomainTokenizer.from_json(files[TOKENIZER_FILE]),
            params=params,
            featurizer=Featurizer.from_json(files["features.json"]) if "features.json" in files else None,
            statistics=json.loads(files["statistics.json"]),
            seen=Seen.from_files(files, has_head=config.head is not None),
            dimensions=read_dimensions(config.parsing, files.__getitem__),
            catalogue=Catalogue.from_bytes(files[CATALOGUE_FILE]) if CATALOGUE_FILE in files else None,
        )

    def digest(self) -> str:
        """A fingerprint of all that `save` writes. A model is the same before and after its test."""
        statistics = {name: value for name, value in self.statistics.items() if name != TESTED}
        untested = dataclasses.replace(self, statistics=statistics)
        files = {name: hashlib.sha256(data).hexdigest() for name, data in untested.files().items()}
        return storage.digest([files, weights_digest(self.params)])

    def save(self, path: storage.PathLike, **facts: Any) -> None:
        """Writes the folder whole or not at all. `facts` go into its manifest."""
        with storage.write_folder(path, KIND, content=self.digest(), **facts) as folder:
            for name, data in self.files().items():
                (folder / name).write_bytes(data)
            (folder / WEIGHTS_FILE).write_bytes(safetensors.numpy.save(flatten(self.params)))

    @classmethod
    def load(cls, path: storage.PathLike) -> Self:
        """Reads a folder, after checking each of its files against the manifest."""
        folder = storage.as_path(path)
        manifest = storage.verify(folder, KIND)
        files = {name: (folder / name).read_bytes() for name in manifest["checksums"]}
        try:
            saved = cls.from_files(files, unflatten(safetensors.numpy.load(files[WEIGHTS_FILE])))
        except (KeyError, ValueError, safetensors.SafetensorError) as error:
            raise DamagedError(f"{folder} cannot be read as a saved model: {error}") from error
        if tested := manifest["facts"].get(TESTED):
            saved.statistics[TESTED] = tested
        return saved


def load_pretrained(path: storage.PathLike) -> SavedModel:
    saved = SavedModel.load(path)
    if saved.config.head is not None:
        raise InputError(f"{path} is fine-tuned already. Start from its run's `pretrained` folder.")
    return saved


def weights_digest(params: Params) -> str:
    return storage.digest({name: hashlib.sha256(x.data).hexdigest() for name, x in flatten(params).items()})


def flatten(params: Params, prefix: str = "") -> dict[str, np.ndarray]:
    """Nested weights by their paths, such as `transformer/norm/scale`. safetensors needs them contiguous."""
    flat: dict[str, np.ndarray] = {}
    for name, value in params.items():
        is_branch = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{name}/") if is_branch else {prefix + name: np.asarray(value, order="C")}
    return flat


def unflatten(flat: Mapping[str, np.ndarray]) -> Params:
    params: Params = {}
    for path, value in sorted(flat.items()):
        *branches, name = path.split("/")
        node = params
        for branch in branches:
            node = node.setdefault(branch, {})
        node[name] = value
    return params
