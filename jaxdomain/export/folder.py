"""The export's folder: a model that stock transformers loads, beside all else that makes the score.

config.json, model.safetensors            the Transformer
tokenizer.json, tokenizer_config.json     its tokens' spellings
anchored.safetensors                      the event vectors and the read-out, unless it is a plain language model
head.safetensors                          for a fine-tuned model
objectives.safetensors                    a pre-trained model's heads, under their names in JAX
NAME.onnx                                 each of its graphs, if they were asked for
the other files of a saved model         but for seen.safetensors, which holds hashed ids
README.md                                 the model card, which has no checksum so that its owner can edit it
"""

import dataclasses
import json
import pathlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from etils import epath

from jaxdomain import storage, versions
from jaxdomain.errors import DamagedError, InputError
from jaxdomain.export.card import model_card
from jaxdomain.export.names import Tensors, from_torch, to_torch
from jaxdomain.export.stock import STOCK_FILES, stock_config, stock_files
from jaxdomain.saved import Params, SavedModel, flatten, unflatten

KIND = "PyTorch export"
_WEIGHTS_FILES = {"model.": "model.safetensors", "anchored.": "anchored.safetensors", "head.": "head.safetensors"}

_OBJECTIVES_FILE = "objectives.safetensors"
_GRAPH_SUFFIX = ".onnx"
_OTHER_WEIGHTS = {
    "model.safetensors.index.json": "Save the model in one piece, with a larger max_shard_size",
    "adapter_model.safetensors": "Merge the adapters and save the whole model",
}
# The keys of config.json that change the outputs, and no weight's shape.
_ARITHMETIC = "rope_parameters", "no_rope_layers", "hidden_act", "rms_norm_eps", "num_attention_heads"

Differences = dict[str, float]


class Export(NamedTuple):
    """What a folder holds."""

    saved: SavedModel
    """The model, whose `params` are only its objectives' heads."""
    tensors: Tensors
    graphs: dict[str, bytes]
    """Any ONNX graphs, by their names."""


def write_export(
    path: storage.PathLike,
    saved: SavedModel,
    tensors: Tensors,
    compare: Callable[[pathlib.Path], Differences] | None = None,
    graphs: Mapping[str, bytes] = {},
) -> Differences:
    """Writes the folder whole or not at all. `compare` gets the draft, and may raise; its result is returned."""
    if broken := [name for name, tensor in tensors.items() if not np.isfinite(tensor).all()]:
        raise InputError(f"The weight {broken[0]} is not finite: training has diverged. Export an earlier step.")
    shareable = dataclasses.replace(saved, seen=saved.seen.without_names())
    with storage.write_folder(path, KIND) as draft:
        for name, data in (shareable.files() | stock_files(saved)).items():
            (draft / name).write_bytes(data)
        for prefix, file in _WEIGHTS_FILES.items():
            # safetensors writes a transposed view's memory as it lies, without a word.
            if part := {name: np.ascontiguousarray(x) for name, x in tensors.items() if name.startswith(prefix)}:
                (draft / file).write_bytes(safetensors.numpy.save(part, metadata={"format": "pt"}))
        if heads := _heads(saved, tensors):
            (draft / _OBJECTIVES_FILE).write_bytes(safetensors.numpy.save(flatten(heads)))
        for name, graph in graphs.items():
            (draft / f"{name}{_GRAPH_SUFFIX}").write_bytes(graph)
        differences = compare(draft) if compare else {}
        (draft / storage.README).write_text(model_card(saved, tensors, differences, graphs), encoding="utf-8")
    return differences


def _heads(saved: SavedModel, tensors: Tensors) -> Params:
    """The heads of the model's objectives, with the weights that PyTorch has for them."""
    twinned = from_torch({name: x for name, x in tensors.items() if name.startswith("objectives.")})
    return {name: twinned.get(name, part) for name, part in saved.params.items() if name.startswith("objectives_")}


def read_export(path: storage.PathLike, *, is_trained: bool = False) -> Export:
    """Checks each file against the manifest, except that with `is_trained` PyTorch may have written its own again."""
    folder = storage.as_path(path)
    manifest = (storage.read_manifest if is_trained else storage.verify)(folder, KIND)
    checksums = manifest["checksums"]
    try:
        own = checksums.keys() - {*_WEIGHTS_FILES.values(), *STOCK_FILES}
        files = {name: storage.read_sealed(folder, checksums, name) for name in own}
        heads = unflatten(safetensors.numpy.load(files[_OBJECTIVES_FILE])) if _OBJECTIVES_FILE in files else {}
        saved = SavedModel.from_files(files, heads)
        for name in versions.outdated_heads(manifest, saved.statistics):
            saved.params.pop(name, None)
        if is_trained:
            _check_rewritten(folder, saved)
        tensors = read_tensors(folder, _load_any if is_trained else safetensors.numpy.load) | to_torch(saved.params)
        graphs = {name.removesuffix(_GRAPH_SUFFIX): files[name] for name in own if name.endswith(_GRAPH_SUFFIX)}
        return Export(saved, tensors, graphs)
    except InputError:
        raise
    except (KeyError, ValueError, FileNotFoundError, safetensors.SafetensorError) as error:
        raise DamagedError(f"{folder} cannot be read as a {KIND}: {error}") from error


def _check_rewritten(folder: epath.Path, saved: SavedModel) -> None:
    """Refuses what `save_pretrained` may have written that would not come back to JAX."""
    for name, remedy in _OTHER_WEIGHTS.items():
        if (folder / name).exists():
            raise InputError(f"{folder} has {name}, whose weights would be left out. {remedy}, and delete that file.")
    found = json.loads((folder / "config.json").read_bytes())
    expected = stock_config(saved.config.transformer)
    for key in _ARITHMETIC:
        if found.get(key) != expected.get(key):
            raise InputError(
                f"{folder}/config.json has {key} = {found.get(key)}, but the model in JAX can only have "
                f"{expected.get(key)}. Train it without that change."
            )


def rewritten_weights(path: storage.PathLike) -> tuple[list[str], list[str]]:
    """The export's files of weights that have been written again since it was sealed, and those that have not."""
    folder = storage.as_path(path)
    checksums = storage.read_manifest(folder, KIND)["checksums"]
    names = [name for name in _WEIGHTS_FILES.values() if name in checksums]
    unchanged = [name for name in names if storage.has_checksum((folder / name).read_bytes(), checksums[name])]
    return [name for name in names if name not in unchanged], unchanged


def read_tensors(folder: storage.PathLike, load: Callable[[bytes], Tensors] = safetensors.numpy.load) -> Tensors:
    """The weights in those of the files that the folder has. The module that takes them refuses any lack."""
    tensors: Tensors = {}
    for prefix, file in _WEIGHTS_FILES.items():
        path = storage.as_path(folder) / file
        if path.exists():
            own = load(path.read_bytes())  # a bare `LlamaModel` saves without the prefix
            tensors |= {prefix + name.removeprefix(prefix): tensor for name, tensor in own.items()}
    return tensors


def _load_any(data: bytes) -> Tensors:
    """NumPy cannot read bf16."""
    from safetensors.torch import load

    return {name: tensor.float().numpy() for name, tensor in load(data).items()}
