"""Times the pre-training step on random tokens, on whatever device JAX finds.

It needs no data, and beside jax, flax and optax only the pure-Python jaxtyping and lazy-loader. From a bare checkout:

PYTHONPATH=. python benchmarks/step.py --preset 24m --rows 8 --length 2048 --dtype bfloat16 --attention auto cudnn
"""

import argparse
import functools
import json
import statistics
import time
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxdomain as jd
from jaxdomain.batch import Part
from jaxdomain.cli.process import keep_freed_memory
from jaxdomain.config.presets import SHAPES, flops_per_position
from jaxdomain.hardware.costs import matmul_peak


def make_config(preset: str, **changes: object) -> types.SimpleNamespace:
    """What the model reads of a `DomainTransformerConfig`, which itself would need pydantic."""
    return types.SimpleNamespace(
        **SHAPES[preset] | changes, field_slots=(1,), positions="rope", dropout=0.0, backbone=None
    )


def time_step(config: types.SimpleNamespace, num_rows: int, dtype: str, repeats: int) -> dict[str, float]:
    """The loss and gradient norm of the first step are there to compare kernels and precisions by."""
    rng, shape = np.random.default_rng(0), (num_rows, config.context)
    ids = rng.integers(4, config.vocab_size, (2, *shape, 1))
    segments, positions = np.divmod(np.broadcast_to(np.arange(config.context), shape), config.context // 2)
    batch = jax.device_put(jd.PretrainBatch(jd.Tokens(ids[0], segments + 1, positions), ids[1]))
    model = jd.DomainTransformerForCausalLM(config, jnp.dtype(dtype))
    plain = jd.DomainTransformerForCausalLM(types.SimpleNamespace(**vars(config) | {"attention": "xla"}))
    params = jax.jit(plain.init)(jax.random.key(0), ids[0, :1, :1])["params"]
    state = jax.jit(lambda params: jd.create_state(model, params, optax.adamw(3e-4)))(params)
    vocabulary = types.SimpleNamespace(layout="flat", parts=[Part("all", 1, config.vocab_size, 1)])
    step = jax.jit(functools.partial(jd.train_step, loss_fn=jd.causal_lm_loss(vocabulary)), donate_argnums=0)

    start, key = time.perf_counter(), jax.random.key(0)
    compiled = step.lower(state, batch, key).compile()
    compile_seconds, times, records = time.perf_counter() - start, [], []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        state, metrics = jax.block_until_ready(compiled(state, batch, key))
        times.append(time.perf_counter() - start)
        records.append({name: float(metrics[name]) for name in ("loss", "grad_norm")})
    rate = num_rows * config.context / statistics.median(times[1:])
    flops = flops_per_position(
        config.num_layers, config.hidden_size, config.mlp_size, config.context, config.vocab_size
    )
    return {"tokens/s": rate, "FLOP/s": rate * flops, "compile seconds": compile_seconds, **records[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="tiny", choices=SHAPES)
    parser.add_argument("--attention", nargs="+", default=["auto"])
    parser.add_argument("--dtype", nargs="+", default=["float32"])
    for name, default in dict(rows=4, length=512, vocab=2048, repeats=5).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    keep_freed_memory()
    for dtype in options.dtype:
        peak = matmul_peak(dtype)
        for attention in options.attention:
            config = make_config(options.preset, vocab_size=options.vocab, context=options.length, attention=attention)
            result = time_step(config, options.rows, dtype, options.repeats)
            setting = {"device": jax.devices()[0].device_kind, "dtype": dtype, "attention": attention}
            print(json.dumps(setting | result | {"share of matmul peak": result["FLOP/s"] / peak}), flush=True)


if __name__ == "__main__":
    main()
