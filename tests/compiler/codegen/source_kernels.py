"""A function launched from CUDA source, using every feature of a launch."""

import dataclasses

from tensorkiln_compiler.targets import import_tvm_without_cuda

import_tvm_without_cuda()

from tvm import te, tirx  # noqa: E402

from tensorkiln_compiler.backends.cuda.source_kernel import Launch, TensorMap, launcher  # noqa: E402

# Each block fetches eight rows by TMA, to the far end of its shared memory, and scales them.
SOURCE = """
extern "C" __global__ void __launch_bounds__(128)
scale(float* out, int rows, float factor, const __grid_constant__ CUtensorMap map) {
  extern __shared__ __align__(128) uint8_t shared[];
  uint32_t barrier = __cvta_generic_to_shared(shared), tile = barrier + 98304;
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("wgmma.fence.sync.aligned;");
  if (threadIdx.x == 0) {
    asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;" ::"r"(barrier) : "memory");
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], 512;" ::"r"(barrier) : "memory");
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];"
                 ::"r"(tile), "l"(&map), "r"(0), "r"(blockIdx.x * 8), "r"(barrier) : "memory");
  }
  __syncthreads();
  asm volatile("{ .reg .pred done; WAIT: mbarrier.try_wait.parity.shared.b64 done, [%0], 0;"
               " @!done bra WAIT; }" ::"r"(barrier) : "memory");
  int index = blockIdx.x * 128 + threadIdx.x;
  if (index < rows * 16) out[index] = factor * ((float*)(shared + 98304))[threadIdx.x];
}
"""


def scale_function(**changes):
    """out = 1.5 * x, for any number of rows of 16."""
    x = te.placeholder((tirx.Var("rows", "int64"), 16), "float32", name="x")
    original = te.create_prim_func([x, te.compute(x.shape, lambda i, j: 1.5 * x[i, j])])
    source, out = original.params
    rows = source.shape[0]
    launch = Launch(
        "scale",
        SOURCE,
        [out, rows, 1.5, TensorMap(source, [16, rows], [64], [16, 8])],
        grid=[(rows + 15) // 16 * 2],
        block=[128],
        shared_bytes=98304 + 512,
        cluster=[2],
        dependent_launch=True,
    )
    return launcher(original, [dataclasses.replace(launch, **changes)])
