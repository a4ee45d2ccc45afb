"""Checks an algorithm for the three passes against the oracle."""

import functools

import jax

import jops
from jops.lowerings.conv import problem
from jops.lowerings.target import Target
from jops.shapes.geometry import ConvPass
from tests import oracle
from tests.samples import normal

CPU = Target("cpu")


def geometry_of(x, w, options):
    (call,) = jax.make_jaxpr(functools.partial(jops.conv, **options))(x, w).eqns
    (eqn,) = (e for e in call.params["jaxpr"].eqns if "geometry" in e.params)
    return eqn.params["geometry"]


def check_passes(rng, x, w, options, algorithm, target=CPU):
    """Calls `algorithm` itself, so that no cache hides a test's changes to it."""
    g = geometry_of(x, w, options)
    arrays = {"x": x, "w": w, "y": normal(rng, *g.shape("y"))}
    expected = (oracle.conv(x, w, **options), *oracle.conv_grads(x, w, arrays["y"], **options))
    for conv_pass, result in zip(ConvPass, expected, strict=True):
        task = problem.Problem(conv_pass, g, target, g.dtype)
        run = jax.jit(lambda a, b, task=task: algorithm(a, b, task))
        oracle.assert_close(run(*(arrays[name] for name in conv_pass.operands)), result)
