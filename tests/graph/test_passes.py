"""Each pass, with a graph before and after it. The results must stay as they were."""

import ast
import textwrap

import numpy as np
import pytest

from numbaconv.graph import Executor, Graph, Node, passes
from numbaconv.graph.passes import concatenation, constants, fusion, rewriting
from tests.helpers import assert_close

SHAPES = {"x": (2, 8, 5, 6), "w": (8, 8, 1, 1), "wide": (8, 16, 1, 1), "halves": (8, 4, 1, 1)}
SHAPES |= dict.fromkeys(("b", "m", "s", "t"), (8,))


def parse(listing):
    """The inverse of printing, for a graph of `x` whose constants have the names above."""
    random, graph = np.random.default_rng(0), Graph(["x"])
    for name in [*SHAPES][1:]:
        graph.add_constant(name, random.random(SHAPES[name], np.float32))
    for line in ast.parse(textwrap.dedent(listing)).body:
        inputs = {str(number): each.id for number, each in enumerate(line.value.args)}
        named = {each.arg: each.value for each in line.value.keywords}
        inputs |= {role: each.id for role, each in named.items() if isinstance(each, ast.Name)}
        options = {key: ast.literal_eval(each) for key, each in named.items() if key not in inputs}
        graph.nodes.append(Node(line.targets[0].id, line.value.func.id, inputs, options))
    return Graph(["x"], graph.nodes, [graph.nodes[-1].name], graph.constants)


def check(pass_, before, after=None):
    """With no `after`, the pass must leave the graph alone."""
    graph, x = parse(before), np.random.default_rng(1).standard_normal(SHAPES["x"], np.float32)
    changed = pass_(graph)
    assert str(graph) == str(parse(before))
    assert [*map(str, changed.nodes)] == textwrap.dedent(after or before).strip().splitlines()
    assert_close(*(Executor(each).run([x])[0] for each in (changed, graph)))


def test_without_unused():
    before = """
        unread = relu(x=x)
        y = tanh(x=x)
    """
    check(rewriting.without_unused, before, "y = tanh(x=x)")


def test_fold_constants():
    before = """
        both = add(x=w, y=w)
        y = conv(x=x, weight=both)
    """
    check(constants.fold_constants, before, "y = conv(x=x, weight=both)")


def test_name_activations():
    before = """
        a = clip(x=x, settings=[0, 6])
        gate = sigmoid(x=a)
        c = multiply(x=gate, y=a)
        ramp = hardsigmoid(x=c, settings=[0.16666667, 0.5])
        y = multiply(x=c, y=ramp)
    """
    after = """
        a = relu6(x=x)
        c = silu(x=a)
        y = hardswish(x=c)
    """
    check(fusion.name_activations, before, after)
    other_slope = """
        ramp = hardsigmoid(x=x, settings=[0.2, 0.5])
        y = multiply(x=x, y=ramp)
    """
    check(fusion.name_activations, other_slope)


def test_norm_into_epilogue():
    before = """
        a = conv(x=x, weight=w)
        y = normalise(x=a, mean=m, scale=s, shift=t)
    """
    after = """
        norm_shift = norm_shift(mean=m, scale=s, shift=t)
        y = conv(x=x, weight=w, scale=s, shift=norm_shift)
    """
    check(fusion.norm_into_epilogue, before, after)


@pytest.mark.parametrize("operator", ["conv", "conv_transpose"])
def test_norm_into_weights(operator):
    before = f"y = {operator}(x=x, weight=halves, bias=b, scale=s, shift=t, groups=2)"
    after = f"y = {operator}(x=x, weight=y.weight, bias=y.bias, groups=2)"
    check(constants.norm_into_weights, before, after)


def test_sum_into_epilogue():
    before = """
        a = conv(x=x, weight=w)
        later = relu(x=x)
        y = add(x=later, y=a)
    """
    after = """
        later = relu(x=x)
        y = conv(x=x, weight=w, addend=later)
    """
    check(fusion.sum_into_epilogue, before, after)
    read_twice = """
        a = conv(x=x, weight=w)
        y = add(x=a, y=a)
    """
    check(fusion.sum_into_epilogue, read_twice)


def test_activation_into_producer():
    before = """
        a = conv(x=x, weight=w)
        c = silu(x=a)
        d = relu(x=c)
        e = normalise(x=d, mean=m, scale=s, shift=t)
        y = relu(x=e)
    """
    after = """
        c = conv(x=x, weight=w, activation='silu')
        d = relu(x=c)
        y = normalise(x=d, mean=m, scale=s, shift=t, activation='relu')
    """
    check(fusion.activation_into_producer, before, after)


def test_norm_into_prologue():
    before = """
        z = conv(x=x, weight=w)
        a = normalise(x=z, mean=m, scale=s, shift=t, activation='relu')
        y = conv(x=a, weight=w, padding=1)
    """
    after = """
        z = conv(x=x, weight=w)
        y = conv(x=z, weight=w, x_mean=m, x_scale=s, x_shift=t, padding=1, x_activation='relu')
    """
    check(fusion.norm_into_prologue, before, after)


def test_gate_into_prologue():
    before = """
        z = conv(x=x, weight=w)
        mean = adaptive_avg_pool(x=z, output_size=1)
        gate = sigmoid(x=mean)
        a = multiply(x=gate, y=z)
        y = conv(x=a, weight=w)
    """
    after = """
        z = conv(x=x, weight=w)
        mean = adaptive_avg_pool(x=z, output_size=1)
        gate = sigmoid(x=mean)
        y = conv(x=z, weight=w, x_gate=gate)
    """
    check(fusion.gate_into_prologue, before, after)


def test_flatten_nested():
    before = """
        a = concat(x, x, axis=1)
        y = concat(a, x, axis=1)
    """
    check(concatenation.flatten_nested, before, "y = concat(x, x, x, axis=1)")


def test_place_parts():
    before = """
        a = conv(x=x, weight=w)
        c = conv(x=a, weight=w)
        both = concat(a, c, axis=1)
        d = conv(x=both, weight=wide)
        y = concat(a, c, d, axis=1)
    """
    after = """
        a = conv(x=x, weight=w) -> y[0:8]
        c = conv(x=a, weight=w) -> y[8:16]
        both = concat(a, c, axis=1) -> y[0:16]
        d = conv(x=both, weight=wide) -> y[16:24]
        y = concat(a, c, d, axis=1) -> y[0:24]
    """
    check(concatenation.place_parts, before, after)
    twice = """
        a = conv(x=x, weight=w)
        y = concat(a, a, axis=1)
    """
    check(concatenation.place_parts, twice)


def test_every_pass_has_a_test():
    assert {f"test_{each.__name__}" for each in passes.PASSES} <= globals().keys()
