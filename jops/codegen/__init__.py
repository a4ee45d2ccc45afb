"""Loops, vectors, threads and the custom call, as Python that writes LLVM IR."""
