"""Runs ONNX's graphs, or single nodes, on JAX arrays."""

from jops.compat.onnx.model import Model
from jops.compat.onnx.nodes import run_node
from jops.compat.onnx.reading import load

__all__ = ["Model", "load", "run_node"]
