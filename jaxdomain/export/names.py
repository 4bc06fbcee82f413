"""The name of every weight in PyTorch. A Flax `kernel` that becomes a `weight` is transposed, as `Linear` wants it."""

import collections
import re

import numpy as np

from jaxdomain.errors import InputError
from jaxdomain.saved import Params, flatten, unflatten

Tensors = dict[str, np.ndarray]

_DENSE = "kernel", "bias"
_RESIDUAL = "norm/scale", "up/kernel", "up/bias", "down/kernel", "down/bias"
_TWINNED = "objectives_next_event/", "objectives_forecast/"

# {} is a layer's number. Where it is on the right alone, Flax stacks the layers along the first axis.
NAMES = {
    "transformer/embed/embedding": "model.embed_tokens.weight",
    "transformer/layers/attention_norm/scale": "model.layers.{}.input_layernorm.weight",
    "transformer/layers/query/kernel": "model.layers.{}.self_attn.q_proj.weight",
    "transformer/layers/key/kernel": "model.layers.{}.self_attn.k_proj.weight",
    "transformer/layers/value/kernel": "model.layers.{}.self_attn.v_proj.weight",
    "transformer/layers/out/kernel": "model.layers.{}.self_attn.o_proj.weight",
    "transformer/layers/mlp_norm/scale": "model.layers.{}.post_attention_layernorm.weight",
    "transformer/layers/gate/kernel": "model.layers.{}.mlp.gate_proj.weight",
    "transformer/layers/up/kernel": "model.layers.{}.mlp.up_proj.weight",
    "transformer/layers/down/kernel": "model.layers.{}.mlp.down_proj.weight",
    "transformer/norm/scale": "model.norm.weight",
    "transformer/event/slopes_{}/embedding": "anchored.event.slopes.{}.weight",
    **{
        f"transformer/{path}": "anchored." + re.sub("(kernel|scale)$", "weight", path).replace("/", ".")
        for path in (
            *("event/values/kernel", "repeats/kernel", "visit/kernel", "next_event/bias", "readout/levels/kernel"),
            *("readout/norm/scale", "readout/mean_scales", "readout/count_scales"),
            *(f"{dense}/{name}" for dense in ("next_event/when", "readout/clock", "readout/states") for name in _DENSE),
            *(f"{mlp}/{name}" for mlp in ("event/mix", "next_event/query", "readout/mix") for name in _RESIDUAL),
        )
    },
    **{f"head/{name}": f"head.{name}" for name in ("center", "spread", "linear", "user_gate")},
    **{f"head/{dense}/{name}": f"head.{dense}.{name}" for dense in ("joined", "joint_output") for name in _DENSE},
    "head/user_norm/scale": "head.user_norm.weight",
    "head/user_norm/bias": "head.user_norm.bias",
    "head/user/kernel": "head.user.kernel",
    "head/user/bias": "head.user.bias",
    "head/plr/frequencies": "head.plr.frequencies",
    "head/plr/kernel": "head.plr.kernel",
    "head/plr/bias": "head.plr.bias",
    "head/plr/missing": "head.plr.missing",
    "head/categories/embedding": "head.categories.weight",
    "head/gate": "head.gate",
    "head/dcn/cross_{}/v/kernel": "head.dcn.cross.{}.v.weight",
    "head/dcn/cross_{}/u/kernel": "head.dcn.cross.{}.u.weight",
    "head/dcn/cross_{}/u/bias": "head.dcn.cross.{}.u.bias",
    "head/dcn/deep_{}/kernel": "head.dcn.deep.{}.kernel",
    "head/dcn/deep_{}/bias": "head.dcn.deep.{}.bias",
    "head/tabular/kernel": "head.tabular.kernel",
    "head/tabular/bias": "head.tabular.bias",
    "head/output/kernel": "head.output.kernel",
    "head/output/bias": "head.output.bias",
    "objectives_next_event/popularity": "objectives.next_event.popularity",
    **{
        f"objectives_forecast/{dense}/{name}": f"objectives.forecast.{dense}.{name.replace('kernel', 'weight')}"
        for dense in ("totals", "count", "volume", "categories", "values", "present")
        for name in _DENSE
    },
}


def is_stock_whole(tensors: Tensors) -> bool:
    """Whether stock transformers loads all of a model's Transformer, so that its own logits predict something."""
    return not any(name.startswith("anchored.") for name in tensors)


def to_torch(params: Params) -> Tensors:
    """Weights, or their gradients, as the `state_dict` of `modules.JointFusionModel` has them."""
    tensors: Tensors = {}
    for path, value in flatten(params).items():
        if path.startswith("objectives_") and not path.startswith(_TWINNED):  # only JAX has use for that head
            continue
        name = NAMES.get(re.sub(r"\d+", "{}", path))
        if name is None:
            raise InputError(f"The weight {path} has no name in PyTorch. Only jaxdomain's own models can be exported.")
        if path.endswith("kernel") and name.endswith("weight"):
            value = value.swapaxes(-1, -2)
        numbers = re.findall(r"\d+", path)
        if "{}" in name and not numbers:
            tensors |= {name.format(number): layer for number, layer in enumerate(value)}
        else:
            tensors[name.format(*numbers)] = value
    return tensors


def from_torch(tensors: Tensors) -> Params:
    """The reverse, for a `state_dict` that the module has taken."""
    paths = {name: path for path, name in NAMES.items()}
    flat = {}
    layers = collections.defaultdict[str, Tensors](dict)
    for name, value in tensors.items():
        path, numbers = paths[re.sub(r"(?<=\.)\d+", "{}", name)], re.findall(r"(?<=\.)\d+", name)
        if path.endswith("kernel") and name.endswith("weight"):
            value = value.swapaxes(-1, -2)
        if numbers and "{}" not in path:
            layers[path][numbers[0]] = value
        else:
            flat[path.format(*numbers)] = value
    stacked = {path: np.stack([each[str(number)] for number in range(len(each))]) for path, each in layers.items()}
    return unflatten(flat | stacked)
