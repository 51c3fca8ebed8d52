// Any matrix packs into a valid pack that gives it back.
#include <fuzzer/FuzzedDataProvider.h>

#include <random>
#include <vector>

#include "fenced.h"

using namespace bitfold;

namespace {

// The input's bytes are a palette of exponents, with shifts for rows and columns: enough structure to be worth coding.
std::vector<u16> make_weights(FuzzedDataProvider& input, i64 rows, i64 cols) {
  const auto take = [&](size_t most) {
    std::vector<u8> bytes = input.ConsumeBytes<u8>(input.ConsumeIntegralInRange<size_t>(0, most));
    return bytes.empty() ? std::vector<u8>{0} : bytes;
  };
  const u32 zeros = input.ConsumeBool() ? input.ConsumeIntegral<u8>() : 0;
  const std::vector<u8> row_shifts = take(8), column_shifts = take(8), palette = take(255);
  const u32 decay = input.ConsumeIntegralInRange(1, 64);
  std::minstd_rand random;
  std::vector<u16> weights(rows * cols);
  for (i64 i = 0; i < rows * cols; ++i) {
    const size_t rank = __builtin_ctz(u32(random())) * decay + random() % decay;
    const u8 exponent = palette[rank / 4 % palette.size()] + row_shifts[i / cols % row_shifts.size()] +
                        column_shifts[i % cols % column_shifts.size()];
    weights[i] = random() % 256 < zeros ? 0 : u16((random() & 0x807F) | exponent << 7);
  }
  return weights;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  const int layout = input.ConsumeIntegralInRange(1, 2);
  const i64 rows = input.ConsumeIntegralInRange(0, 48), cols = input.ConsumeIntegralInRange(0, 320);
  const std::vector<u16> weights = make_weights(input, rows, cols);

  u64 bytes;
  insist(bitfold_pack_workspace(rows, cols, BITFOLD_HOST, &bytes) == BITFOLD_OK, "it has a workspace");
  std::vector<u8> workspace(bytes, 0xA5);
  const bitfold_context context = {nullptr, workspace.data(), bytes, 1, 0};
  insist(bitfold_pack_measure(weights.data(), rows, cols, layout, BITFOLD_HOST, &context, &bytes) == BITFOLD_OK,
         "it is measured");
  std::vector<u8> pack(bytes, 0xA5);
  bitfold_matrix matrix;
  insist(
      bitfold_pack_write(weights.data(), rows, cols, BITFOLD_HOST, &context, pack.data(), bytes, &matrix) == BITFOLD_OK,
      "it is written");

  insist(bitfold_validate(fenced(pack.data(), bytes), bytes, &matrix) == BITFOLD_OK, "it is valid");
  std::vector<u16> out(weights.size());
  insist(bitfold_unpack(&matrix, 0, rows, out.data(), &context) == BITFOLD_OK && out == weights, "it comes back");
  return 0;
}
