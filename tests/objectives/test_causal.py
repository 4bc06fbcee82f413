import functools

import jax
import numpy as np
import pytest
import scipy.special
from flax.training.train_state import TrainState

import jaxdomain as jd
from jaxdomain.batch import EOS, PAD
from jaxdomain.objectives.causal import add_up_in_blocks
from jaxdomain.training.devices import make_mesh
from tests.synthetic import fit_tokenizer, make_events, model_config


@functools.cache
def build(layout):
    tokenizer, rng = fit_tokenizer(layout), np.random.default_rng(0)
    dataset = jd.prepare_clm_dataset(make_events(3, longest=3), tokenizer, 15)
    batch = jax.tree.map(lambda *rows: np.stack(rows), dataset[0], dataset[-1], dataset[0])
    model = jd.DomainTransformerForCausalLM(model_config(tokenizer, attention="xla"))
    shapes = jax.eval_shape(model.init, jax.random.key(0), *batch.tokens)["params"]
    return tokenizer, model, jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32) / 2, shapes), batch


def sums(tokenizer, hidden, embedding, batch):
    """The loss of a model that gives these two factors of its logits."""
    loss_fn = jax.jit(jd.causal_lm_loss(tokenizer), static_argnums=1)
    return jax.device_get(loss_fn((hidden, embedding), lambda variables, *_, **__: variables["params"], batch, None))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["event", "flat"])
def test_the_loss_matches_its_definition_also_in_blocks(layout):
    tokenizer, model, params, batch = build(layout)
    batch = batch._replace(targets=batch.targets.copy())
    batch.targets[0, 0], batch.targets[0, 0, 0] = PAD, EOS
    logits = np.asarray(jax.jit(model.apply)({"params": params}, *batch.tokens))
    parts = tokenizer.parts if tokenizer.layout == "event" else [tokenizer.parts[0]._replace(start=0, stop=10**6)]
    losses = []
    for row, ids in zip(logits.reshape(45, -1), batch.targets.reshape(45, -1), strict=True):
        for part in parts:
            if len(mine := ids[(ids != PAD) & (ids >= part.start) & (ids < part.stop)]):
                losses.append(-scipy.special.log_softmax(row[part.start : part.stop])[mine - part.start].mean())
    hidden, embedding = jax.jit(functools.partial(model.apply, method="factored_logits"))(
        {"params": params}, *batch.tokens
    )
    for repeats in (1, 501):  # so long a row has millions of logits, and is taken in blocks
        longer, long_hidden = jax.tree.map(lambda x, n=repeats: np.repeat(x, n, axis=1), (batch, hidden))
        total, weight, aux = sums(tokenizer, long_hidden, embedding, longer)
        by_field = sum(value[0] for name, value in aux.items() if name.startswith("loss/"))
        assert (total, by_field) == pytest.approx((repeats * sum(losses),) * 2, rel=1e-4)
        assert weight == repeats * len(losses)


@pytest.mark.slow
def test_micro_batches_with_1_9_and_0_targets_give_the_gradient_of_one_batch():
    tokenizer, model, params, batch = build("flat")
    batch = batch._replace(targets=np.zeros_like(batch.targets))
    batch.targets[0, :1, 0], batch.targets[1, :9, 0] = 5, 6
    state, loss_fn = TrainState(0, model.apply, params, None, None), jd.causal_lm_loss(tokenizer)
    gradients = jax.jit(jd.compute_gradients, static_argnames=("loss_fn", "num_microbatches"))
    whole, split = (gradients(state, batch, None, loss_fn=loss_fn, num_microbatches=count) for count in (1, 3))
    assert split[1].weight == 10 and all(np.any(grad) for grad in jax.tree.leaves(jax.device_get(split[0])))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), whole, split)


@pytest.mark.parametrize(
    ("task", "outputs", "label", "expected"),
    [
        ("binary", [[0.0], [np.log(3)]], 1, (np.log(2) + np.log(4 / 3)) / 2),
        ("multiclass", [[0.0, 0.0, 0.0], [0.0, 0.0, np.log(2)]], 2, (np.log(3) + np.log(2)) / 2),
        ("regression", [[1.0], [4.0]], 2.0, 2.5),
    ],
)
def test_each_member_has_its_own_label_loss_and_examples_are_weighted(task, outputs, label, expected):
    batch = np.array([outputs] * 2, np.float32), np.array([label] * 2), np.array([3.0, 0.0])
    total, weight, _ = jd.label_loss(task)(None, lambda _, outputs: outputs, batch, None)
    assert (float(total), float(weight)) == pytest.approx((3 * expected, 3), rel=1e-5)


def test_an_unknown_task_is_refused():
    with pytest.raises(jd.InputError, match="no task 'binery'"):
        jd.label_loss("binery")


def test_the_blocks_gradients_add_up_in_fp32_on_each_device():
    """With so large a vocabulary each position is a block. In bf16, adding a 1 or a 2 to 512 changes nothing."""
    hidden = np.tile(np.array([1, 1, 512, 1, 1], jax.numpy.bfloat16)[None, :, None], (4, 1, 1))

    def total(embedding):
        return add_up_in_blocks(lambda hidden, table, _: (hidden * table[0, 0]).sum(), hidden, embedding, hidden)

    with jax.set_mesh(make_mesh()):
        assert jax.jit(jax.grad(total))(np.ones((2**20, 1), jax.numpy.bfloat16))[0, 0] == 4 * 516


@pytest.mark.parametrize(("platform", "rows", "blocked"), [("cpu", 1, True), ("tpu", 8, False), ("tpu", 32, True)])
def test_an_accelerator_takes_blocks_only_to_bound_its_memory(platform, rows, blocked):
    hidden, embedding = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in [(2 * rows, 2048, 8), (8300, 8)])
    device = jax.sharding.AbstractDevice("", None, platform)
    mesh = jax.sharding.AbstractMesh((2,), ("data",), (jax.sharding.AxisType.Auto,), abstract_device=device)
    with jax.sharding.use_abstract_mesh(mesh):
        program = jax.make_jaxpr(functools.partial(add_up_in_blocks, lambda hidden, *_: hidden.sum()))
        assert ("scan" in str(program(hidden, embedding, hidden))) == blocked
