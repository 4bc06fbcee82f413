"""What one step costs a device, counted from its program: the bytes that it sends, and the work of its matrix unit."""

import collections
import math
import re
import time
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params

_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_CALLEES = re.compile(r"\b(?:body|calls|to_apply|\w+_computations?)=(\{[^}]*\}|%?[\w.-]+)")
# Of an asynchronous pair, it is the second whose shape is that of the result alone.
_COLLECTIVE = re.compile(r" = (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-done)?\(")
# A TPU starts a collective in one fusion, and names it again beside the products that it overlaps, and where it ends.
_CONTINUES = re.compile(r' convolution\(|"AsyncCollectiveDone"')
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_PASSES = {jax.lax.Precision.HIGH: 3, jax.lax.Precision.HIGHEST: 6}  # of bf16, for a product in fp32


def traffic(hlo: str, num_devices: int) -> dict[str, float]:
    """Counts the bytes that a device sends around a ring of all devices, for each kind of collective.

    `hlo` is the text of a partitioned program whose loops are scans, such as `Compiled.as_text()`.
    """
    found = _COMPUTATION.findall(hlo)
    bodies = {name: body for _, name, body in found}
    others = (num_devices - 1) / num_devices  # the share of an array that is on other devices
    shares = {"all-reduce": 2 * others, "reduce-scatter": num_devices - 1, "collective-permute": 1}
    sent: dict[str, float] = collections.defaultdict(float)

    def visit(name: str, times: int) -> None:
        for line in bodies[name].splitlines():
            if collective := _COLLECTIVE.search(line):
                shape, kind = collective.groups()
                sent[kind] += times * shares.get(kind, others) * _bytes(shape)
            for callee in re.findall(r"[\w.-]+", " ".join(_CALLEES.findall(line))):
                if not (" fusion(" in line and _CONTINUES.search(bodies[callee])):
                    visit(callee, times * _trips(line, bodies))

    visit(next(name for is_entry, name, _ in found if is_entry), 1)
    return dict(sent)


def matrix_flops(jaxpr: Any, num_devices: int, width: int) -> float:
    """Counts the FLOPs for which the products occupy a device's matrix unit, a square of this width.

    Unlike a model's FLOPs, they include what is recomputed, and the zeros that fill the unit beside a narrow matrix.
    """
    total = 0.0
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        params = equation.params
        if name == "dot_general":
            total += _product_flops(equation, width) / num_devices
        sharers = 1 if name == "shard_map" else num_devices
        inner = [matrix_flops(each, sharers, width) for each in jaxprs_in_params(params)]
        if name == "pallas_call":  # splash attention, which skips the blocks above the diagonal
            grid = params["grid_mapping"].grid
            blocks = grid[-1]
            total += sum(inner) * math.prod(grid) * (blocks + 1) / (2 * blocks)
        elif inner:
            total += max(inner) * (params["length"] if name == "scan" else 1)
    return total


def matmul_peak(dtype: Any = "float32") -> float:
    """Measures the FLOP/s that a large matrix product reaches on one device: what to set those costs against."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    x = jnp.ones((size, size), dtype)
    product = jax.jit(jnp.matmul)
    times = []
    for _ in range(5):
        start = time.perf_counter()
        product(x, x).block_until_ready()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def _bytes(shape: str) -> float:
    """Adds up the arrays in an HLO shape, such as `(bf16[8,128], pred[4])`."""
    total = 0.0
    for bits, sizes in _ARRAY.findall(shape):
        count = math.prod(int(size) for size in sizes.split(",") if size)
        total += count * int(bits or 8) / 8
    return total


def _trips(line: str, bodies: dict[str, str]) -> int:
    """How often an instruction calls its computations. A scan's condition compares a counter with its length."""
    if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', line):
        return int(known[1])
    condition = re.search(r"\bcondition=%?([\w.-]+)", line)
    return max(map(int, re.findall(r"constant\((\d+)\)", bodies[condition[1]])), default=1) if condition else 1


def _product_flops(equation: Any, width: int) -> int:
    """The right operand lies in the unit, in whole tiles, and the rows of the left one stream through."""
    left, right = (each.aval for each in equation.invars)
    (contracted, _), (batched, _) = equation.params["dimension_numbers"]
    depth = math.prod(left.shape[axis] for axis in contracted)
    count = math.prod(left.shape[axis] for axis in batched)
    rows = left.size // max(depth * count, 1)
    columns = right.size // max(depth * count, 1)
    tiles = math.ceil(depth / width) * math.ceil(columns / width)
    precision = equation.params["precision"]
    passes = _PASSES.get(precision[0], 1) if isinstance(precision, tuple) and left.dtype == "float32" else 1
    return 2 * passes * count * rows * tiles * width**2
