// Every kernel, as one module. kernels/cuda/compile.py turns it into sm_90.cubin.

#include "rows.cuh"
#include "attention.cuh"
#include "products.cuh"
#include "adapters.cuh"
#include "experts.cuh"
#include "sampling.cuh"
