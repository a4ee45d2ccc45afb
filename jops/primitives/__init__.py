"""JAX primitives: abstract evaluation, differentiation and batching."""

from jops.primitives import backward as backward  # It completes the rules of `chain`.
