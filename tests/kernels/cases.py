"""Seeded geometry for the kernels, and the processors that they are written for."""

import dataclasses
import re

import numpy as np

from jops.codegen import machine
from jops.lowerings.conv.problem import Problem
from jops.lowerings.target import Target
from jops.shapes.geometry import ConvGeometry
from jops.shapes.window import Window
from tests.samples import geometry


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def checked(rng, has_dots=True):
    """This processor, as if it had other vectors and threads, with every address checked."""
    lanes, registers = pick(rng, (4, 32), (8, 16), (16, 32), (16, 32))
    changes = {"lanes": lanes, "registers": registers, "workers": pick(rng, 1, 2, 5, 64)}
    if rng.random() < 0.3 or not has_dots:
        changes["features"] = re.sub(
            r"\+(avx\w*vnni|avx512bf16|i8mm)", r"-\1", machine.host().features
        )
    return machine.writing_for(dataclasses.replace(machine.host(), checked=True, **changes))


def windows(rng, centred):
    """Sizes and windows. Some axes are short and odd, and others are like those of layers."""
    rank = int(rng.integers(1, 4))
    sizes, taps, options = geometry(rng, rank)
    axes = []
    for i, n in enumerate(sizes):
        window = Window(
            taps[i], options["strides"][i], options["dilation"][i], *options["padding"][i]
        )
        if rng.random() < 0.5 or (centred and i == rank - 1):
            k = pick(rng, 3, 3, 5, 7, *[2, 4] * (not centred), *[11, 31] * (rank == 1))
            stride, dilation = pick(rng, 1, 1, 1, 2), pick(rng, 1, 1, 1, 2, 3)
            pad = dilation * (k - 1) // 2
            n, window = (
                int(rng.integers(2, (300, 40, 14)[rank - 1])),
                Window(k, stride, dilation, pad, pad),
            )
        axes.append((n, window))
    return tuple(zip(*axes, strict=True))


def conv_geometry(rng, name):
    while True:
        sizes, sliding = windows(rng, centred=name == "winograd")
        if name == "channelwise":
            groups = pick(rng, 1, 2, 3, 5, 16, 17, 40, 100)
            depth, width = pick(
                rng, *[(1, 1)] * 4, (1, 2), (1, 3), (2, 2), (3, 5), (8, 8), (4, 1), (1, 20)
            )
        else:
            groups, depth = pick(rng, 1, 1, 2, 3), pick(rng, 1, 2, 3, 8, 17, 32, 48, 70, 400)
            width = pick(rng, 1, 3, 5, 16, 20, 64, 90, 130)
        g = geometry_of(pick(rng, 1, 2, 3), sizes, sliding, groups, depth, width)
        if g.products < 10**8 and (name != "winograd" or np.prod(g.taps) * depth < 8192):
            return g


def geometry_of(batch, sizes, sliding, groups, depth, width):
    return ConvGeometry(
        op="conv",
        layout=None,
        kernel_layout=None,
        batch=batch,
        sizes=sizes,
        windows=sliding,
        in_channels=groups * depth,
        out_channels=groups * width,
        groups=groups,
        dtype=np.dtype(np.float32),
        precision=None,
    )


def problem(conv_pass, g):
    return Problem(conv_pass, g, Target("cpu"), g.dtype)


def options_of(sliding):
    return {
        "strides": [w.stride for w in sliding],
        "dilation": [w.dilation for w in sliding],
        "padding": [(w.low, w.high) for w in sliding],
    }
