"""How a step is run: kernels, the tape, the compiler, CUDA graphs, threads and processes. It knows no algorithm."""
