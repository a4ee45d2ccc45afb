"""Turns the convolutions of a frozen model into int8 ones, where that does little harm."""

from jops.programs.quantizing.model import quantize_model

__all__ = ["quantize_model"]
