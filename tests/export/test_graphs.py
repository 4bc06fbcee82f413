"""The exported module can be traced into one graph, which takes a batch of any size."""

import numpy as np
import pytest

import jaxdomain as jd
from tests.export.test_scorer import TASKS, every_task, whole_batch

pytestmark = pytest.mark.slow


def first_rows(batch, count):
    return {name: values[:count] for name, values in batch.items()}


@pytest.mark.parametrize("task", [*TASKS, "total"])
def test_an_exported_program_scores_any_number_of_rows(torch, exports, in_jax, events, labels, task):
    """The whole batch has an empty history, and some beyond the context."""
    scorer = jd.load(exports(task).path)
    batch = whole_batch(torch, scorer.dataset(events, labels[task]))
    rows = torch.export.Dim("rows")
    shapes = {name: {0: rows} for name in batch}
    program = torch.export.export(scorer.module, (), first_rows(batch, 3), dynamic_shapes=shapes).module()
    expected = in_jax(task).predict(events, labels[task])["score"]
    for count in (1, 5, len(expected)):
        scores = program(**first_rows(batch, count))["scores"].detach().amax(dim=1)
        np.testing.assert_allclose(scores, expected[:count], atol=1e-5, rtol=0)


@every_task
def test_it_compiles_into_one_graph_with_its_loss(torch, exports, events, labels, task):
    scorer = jd.load(exports(task).path)
    batch = whole_batch(torch, scorer.dataset(events, labels[task], split="train"))
    torch.compiler.reset()
    compiled = torch.compile(scorer.module, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(**batch), scorer.module(**batch), atol=1e-5, rtol=0)
