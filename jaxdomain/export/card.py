"""The model card. Whatever comes from the user's data stays within JSON in a code block, where it is only text."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from jaxdomain.export.names import Tensors, is_stock_whole
from jaxdomain.saved import SavedModel

_INTRODUCTION = """---
library_name: transformers
tags: [jaxdomain, event-logs]
---

# A {stage} model of event logs

A causal Transformer over users' histories of events, exported by jaxdomain. Its vocabulary{transforms} and
statistics hold values from the training data: share it as you would share those."""

_USE = """From raw events, with `jaxdomain[torch]` installed. DIR is this folder, and JAX is never imported.

```python
import jaxdomain as jd

scorer = jd.load("DIR")
scorer.{method}("events.parquet", "examples.parquet")
scorer.module  # a trainable torch.nn.Module
```

The Transformer alone loads in stock transformers.

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

model, tokenizer = AutoModelForCausalLM.from_pretrained("DIR"), AutoTokenizer.from_pretrained("DIR")
```

"""

_ONNX = """`jd.load` scores with these graphs wherever `onnxruntime` is installed, and then needs no PyTorch.
docs/reference/serving.md in jaxdomain describes their inputs.

"""

_JOINED = """The model looks values up in these. One with no rows is personal: give your own beside the events.

"""

_LAYOUTS = {
    "flat": "An event is a run of tokens and a separator, so it works as any causal language model does.",
    "event": (
        "An event is one position with several tokens, so give it `inputs_embeds`, not `input_ids`: the sum over\n"
        "`config.field_slots` of the mean embedding of each field's tokens, without the padding.\n"
        "`jaxdomain.export.modules.FieldEmbedding` computes it."
    ),
    "anchored": (
        "That is only its layers: the event vectors that they take and the read-out that follows them are in\n"
        "`anchored.safetensors`, which `scorer.module` runs. The stock model's own logits predict nothing."
    ),
}


def model_card(
    saved: SavedModel, tensors: Tensors, differences: Mapping[str, float], graphs: Collection[str] = ()
) -> str:
    """The text of the export's README.md."""
    config = saved.config
    tokenizer = saved.tokenizer
    featurizer = saved.featurizer
    sizes = {"weights": sum(tensor.size for tensor in tensors.values()), "layout": saved.layout}
    sizes |= config.transformer.model_dump(exclude={"attention", "dropout", "field_slots", "anchoring"})
    sections = {
        "Use": _USE.format(method="predict" if featurizer else "embed")
        + _LAYOUTS[tokenizer.layout if is_stock_whole(tensors) else "anchored"],
        "Schema": _block(tokenizer.schema.model_dump(exclude_none=True)),
        "Sizes": _block(sizes),
    }
    if graphs:
        sections["ONNX"] = _ONNX + _block([f"{name}.onnx" for name in graphs])
    if saved.dimensions:
        tables = {
            each.title: {"columns": each.frame.columns, "rows": each.frame.height} for each in saved.stored_dimensions()
        }
        sections["Joined tables"] = _JOINED + _block(tables)
    if featurizer and config.target and config.head:
        features = {"features": featurizer.given, "derived_features": len(featurizer.sources)}
        sections["Task"] = _block(config.target.model_dump(exclude_defaults=True) | features)
        sections["Head"] = _block(config.head.model_dump())
    if metrics := saved.statistics.get("metrics"):
        where = "A `share` of the way to this step" if "share" in metrics else "At this step"
        sections["Metrics"] = f"{where} of training, on the data kept for validation.\n\n" + _block(metrics)
    sections["Agreement with JAX"] = (
        "The largest differences on sample inputs; for values beyond ±1, relative ones.\n\n" + _block(differences)
        if differences
        else "These weights were not compared with JAX's."
    )
    introduction = _INTRODUCTION.format(
        stage="fine-tuned" if featurizer else "pre-trained", transforms=", feature transforms" if featurizer else ""
    )
    return "\n\n".join([introduction, *(f"## {title}\n\n{text}" for title, text in sections.items())]) + "\n"


def _block(value: Any) -> str:
    """JSON escapes line breaks, so no text within can close the block."""
    return f"```json\n{json.dumps(value, indent=2, ensure_ascii=False)}\n```"
