"""`jaxdomain selftest`: checks this machine's devices on a made-up log, and measures how well training uses them."""

import functools
import math
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxdomain.config.model import Anchoring, DomainTransformerConfig
from jaxdomain.config.presets import SHAPES
from jaxdomain.config.stages import PretrainConfig
from jaxdomain.config.training import Precision
from jaxdomain.errors import InputError, RunError
from jaxdomain.hardware.costs import matmul_peak
from jaxdomain.labels import examples_at
from jaxdomain.models import DomainTransformerForCausalLM
from jaxdomain.models.attention import attend, best_kernel
from jaxdomain.schema import Schema
from jaxdomain.scoring.jax_backend import JaxBackend
from jaxdomain.scoring.scorer import Scorer
from jaxdomain.tables import EventLog, read_events
from jaxdomain.tokenizer import DomainTokenizer
from jaxdomain.training import activation_dtype
from jaxdomain.training.devices import make_mesh, place_batch
from jaxdomain.workflows import demo
from jaxdomain.workflows.datasets import prepare_clm_dataset
from jaxdomain.workflows.stepwise import ModelRun, pretrain_domain_model

_HALF = 6  # steps before the stop, and after it
_EVENTS_PER_USER = 18  # a little fewer than the demo's, so that no batch runs short
_SCHEMA = Schema(user="card", time="time", fields={"amount": "amount", "merchant": "category", "kind": "category"})


class Check(NamedTuple):
    """How far a result lies from its reference, as a share of the reference's size."""

    name: str
    error: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit  # so NaN fails

    def __str__(self) -> str:
        return f"{'ok' if self.passed else 'FAILED'}: {self.name} (error {self.error:.1e}, limit {self.limit:.0e})"


def selftest(
    preset: Literal["tiny", "small", "24m-wide", "330m-wide"] | None = None, precision: Precision = "auto"
) -> Iterator[str]:
    """Yields a line for each check as it ends, and one for the speed. After them it raises if a check failed."""
    if jax.process_count() > 1:
        raise InputError(f"`selftest` checks one host, and here are {jax.process_count()}. Run it on a smaller slice.")
    preset = preset or ("tiny" if jax.default_backend() == "cpu" else "24m-wide")
    config = PretrainConfig(max_steps=2 * _HALF, logging_steps=_HALF, precision=precision).sized(preset, num_rows=1)
    context = SHAPES[preset]["context"]
    dtype = np.dtype(activation_dtype(precision))
    yield f"{jax.device_count()} x {jax.devices()[0].device_kind}, JAX {jax.__version__}, {preset} in {dtype}"
    checks = [check_attention(context, head_size, dtype) for head_size in (16, 128)]
    yield from map(str, checks)

    num_rows = 2 * _HALF * config.rows_per_device * jax.device_count()
    events, _ = demo.generate(num_rows * context // _EVENTS_PER_USER)
    log = read_events(events, _SCHEMA)
    tokenizer = DomainTokenizer.fit(log, _SCHEMA)
    shape = DomainTransformerConfig.from_preset(preset, vocab_size=tokenizer.vocab_size, anchoring=Anchoring(visit=0))
    dataset = prepare_clm_dataset(log, tokenizer, context)
    train = functools.partial(pretrain_domain_model, DomainTransformerForCausalLM(shape), tokenizer, dataset)
    whole = _on_host(train(config))
    checks += [check_resume(train, config, whole), check_scoring(whole.scorer, read_events(events.head(200), _SCHEMA))]
    yield from map(str, checks[-2:])
    yield _speed(whole.history[-1], dtype)
    if failed := [check.name for check in checks if not check.passed]:
        raise RunError(f"Do not train here yet. This failed: {'; '.join(failed)}.")


def check_attention(length: int, head_size: int, dtype: Any) -> Check:
    """The default kernel's output and gradients on packed rows, one on each device, against the definition in fp32."""
    rng = np.random.default_rng(0)
    mesh = make_mesh()
    inputs = rng.normal(size=(4, mesh.size, length, 2, head_size)).astype(dtype)
    segment_ids = np.sort(rng.integers(1, 4, (mesh.size, length), np.int32))
    segment_ids[:, -5:] = 0

    def results(function: Callable[..., Array], dtype: Any) -> PyTree:
        def both(q: Array, k: Array, v: Array, direction: Array, segment_ids: Array) -> tuple[Array, ...]:
            out, backward = jax.vjp(lambda *heads: function(*heads, segment_ids), q, k, v)
            return out, *backward(direction)

        batch = place_batch((*inputs.astype(dtype), segment_ids), mesh)
        with jax.set_mesh(mesh):
            return jax.jit(both)(*batch)

    with jax.default_matmul_precision("highest"):
        expected = results(_definition, np.float32)
    error = np.max([_norm(a, b) / _norm(b) for a, b in zip(results(attend, dtype), expected, strict=True)])
    is_exact = dtype == np.float32 and jax.default_backend() == "cpu"
    name = f"{best_kernel(inputs[0])} attention with heads of {head_size}, against its definition"
    return Check(name, error, 1e-4 if is_exact else 2e-2)


def check_resume(train: Callable[..., ModelRun], config: PretrainConfig, whole: ModelRun) -> Check:
    """The weights of a run that was stopped halfway, against the distance that `whole` went from there."""
    with tempfile.TemporaryDirectory() as folder:
        config = config.replace(output_dir=folder)
        half = _on_host(train(config, callback=lambda record: record["step"] == _HALF))
        resumed = train(config)
    went_on = resumed.history[: len(half.history)] == half.history  # speeds included, so no step was repeated
    error = _norm(resumed.params, whole.params) / _norm(whole.params, half.params) if went_on else math.inf
    # A GPU adds up in no fixed order, so that no two runs agree exactly.
    return Check("a save and a resume, against a whole run", error, 0.2 if jax.default_backend() == "gpu" else 1e-6)


def check_scoring(scorer: Scorer, log: EventLog) -> Check:
    """Embeddings as `embed` gives them, against those without a fused kernel and with no product rounded."""
    model = JaxBackend.of(scorer.saved).model
    examples = examples_at(log)
    plain = JaxBackend(model.clone(config=model.config.replace(attention="xla")), scorer.saved.params)
    with jax.default_matmul_precision("highest"):
        expected = Scorer(scorer.saved, plain).embed_examples(log, examples)
    error = _norm(scorer.embed_examples(log, examples), expected) / _norm(expected)
    return Check("scoring, against full precision", error, 1e-3)


def _on_host(run: ModelRun) -> ModelRun:
    """Frees the run's state, for which the devices may have no room beside the next one's."""
    jax.tree.map(lambda x: x.delete(), run.state)
    return run


def _definition(q: Array, k: Array, v: Array, segment_ids: Array) -> Array:
    allowed = (segment_ids[:, :, None] == segment_ids[:, None, :]) & jnp.tri(q.shape[1], dtype=bool)[None]
    scores = jnp.einsum("bqhk,bthk->bhqt", q, k) / math.sqrt(q.shape[-1])
    return jnp.einsum("bhqt,bthk->bqhk", jax.nn.softmax(scores, where=allowed[:, None]), v)


def _norm(tree: PyTree, origin: PyTree = None) -> float:
    """Of all of a tree's numbers, or of their distance from another's."""
    tree = jax.tree.map(lambda x: np.asarray(x, np.float32), tree)
    tree = tree if origin is None else jax.tree.map(np.subtract, tree, origin)
    return math.hypot(*map(np.linalg.norm, jax.tree.leaves(tree)))


def _speed(record: dict[str, Any], dtype: Any) -> str:
    flops = record["flops_per_second"]
    line = f"{record['events_per_second']:,.0f} events/s, {flops / 1e12:.3g} TFLOP/s"
    line += f", data wait {record['data_wait_per_second']:.0%}"
    if "mfu" in record:
        return f"{line}, MFU {record['mfu']:.1%}"
    peak = matmul_peak(dtype) * (1 if jax.default_backend() == "cpu" else jax.device_count())  # CPU devices share cores
    return f"{line}, MFU {flops / peak:.1%} (against a large matrix product, as this device's peak is not listed)"
