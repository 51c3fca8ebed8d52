// The fused product's instances for every GPU.
#include "cuda/fused.cuh"
#include "cuda/mma_engine.cuh"

namespace bitfold::cuda {

void launch_mma(const bitfold_matrix& matrix, int block_tokens, const FusedParameters<DenseJobs>& parameters,
                const Launch& how) {
  const bool aligned = rows_aligned(parameters.io.x, parameters.io.x_stride, parameters.io.tokens);
  with_value(plan::MmaTokens(), block_tokens, [&](auto tokens) {
    launch_fused<MmaEngine<tokens.value>>(matrix.layout, parameters, {u32(matrix.cols), aligned}, how);
  });
}

}  // namespace bitfold::cuda
