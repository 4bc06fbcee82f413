"""The token store, the packing plan, and Grain datasets over them."""

from jaxdomain.data.corpus import Corpus
from jaxdomain.data.finetuning import ExampleConfig, FinetuneDataset, FinetuneRows
from jaxdomain.data.partitions import Partitions
from jaxdomain.data.pretraining import PackedDataset, pack
from jaxdomain.data.store import encode_log, open_store, write_store

__all__ = [
    "Corpus",
    "ExampleConfig",
    "FinetuneDataset",
    "FinetuneRows",
    "PackedDataset",
    "Partitions",
    "encode_log",
    "open_store",
    "pack",
    "write_store",
]
