"""CPU kernels, written with `codegen`. Each takes any number of spatial axes."""
