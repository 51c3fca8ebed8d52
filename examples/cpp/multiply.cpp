// Packs a matrix on the host, and multiplies by it.
#include <bitfold.h>

#include <cstdlib>
#include <cstring>
#include <iostream>
#include <random>
#include <vector>

void must(bitfold_status status) {
  if (status == BITFOLD_OK) return;
  std::cerr << bitfold_status_text(status) << ": " << bitfold_last_error() << '\n';
  std::exit(2);
}

uint16_t to_bf16(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits >> 16;
}

int main() {
  const int64_t rows = 500, cols = 1000, column = 7;
  std::mt19937 random;
  std::normal_distribution<float> normal(0, 0.02f);
  std::vector<uint16_t> weights(rows * cols);
  for (uint16_t& weight : weights) weight = to_bf16(normal(random));

  // Measure, allocate exactly, write.
  bitfold_context context{};
  must(bitfold_pack_workspace(rows, cols, BITFOLD_HOST, &context.workspace_bytes));
  std::vector<char> workspace(context.workspace_bytes);
  context.workspace = workspace.data();
  uint64_t bytes;
  must(bitfold_pack_measure(weights.data(), rows, cols, BITFOLD_LAYOUT_COMPACT, BITFOLD_HOST, &context, &bytes));
  std::vector<char> pack(bytes);
  bitfold_matrix matrix;
  must(bitfold_pack_write(weights.data(), rows, cols, BITFOLD_HOST, &context, pack.data(), bytes, &matrix));
  std::cout << 8.0 * bytes / weights.size() << " bits a weight\n";

  // A one-hot x picks out a column.
  std::vector<uint16_t> x(cols), y(rows);
  x[column] = to_bf16(1);
  must(bitfold_product(&matrix, x.data(), cols, 1, nullptr, y.data(), rows, nullptr, nullptr));
  int wrong = 0;
  for (int64_t row = 0; row < rows; ++row) wrong += y[row] != weights[row * cols + column];
  std::cout << wrong << " of " << rows << " outputs are wrong\n";
  return wrong > 0;
}
