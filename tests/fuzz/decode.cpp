// Whatever passes the validator can be unpacked, looked up and multiplied without leaving any buffer.
#include <functional>
#include <string_view>
#include <vector>

#include "fenced.h"

using namespace bitfold;

namespace {

constexpr bitfold_context kOneThread = {nullptr, nullptr, 0, 1, 0};
constexpr u16 kOne = 0x3F80;

void unpack(const bitfold_matrix& matrix, u64 dice) {
  const i64 first = dice % 2 ? dice / 2 % matrix.rows : 0, count = matrix.rows - first;
  std::vector<u16> out(count * matrix.cols);
  insist(bitfold_unpack(&matrix, first, count, out.data(), &kOneThread) == BITFOLD_OK, "it unpacks");
}

void look_up(const bitfold_matrix& matrix, u64 dice) {
  const i64 ids[] = {matrix.rows - 1, i64(dice % matrix.rows), 0};
  std::vector<u16> out(3 * matrix.cols);
  insist(bitfold_lookup(&matrix, ids, 3, out.data(), &kOneThread) == BITFOLD_OK, "it looks up");
}

void multiply(const bitfold_matrix& matrix, u64 dice) {
  const i64 choices[] = {1, 1, 1, 2, 3, 5, 9, 17}, tokens = choices[dice % 8];
  bitfold_plan plan;
  insist(bitfold_plan_product(&matrix, tokens, nullptr, &plan) == BITFOLD_OK, "it has a plan");
  std::vector<u8> workspace(plan.workspace_bytes);
  const bitfold_context context = {nullptr, workspace.data(), workspace.size(), 1, 0};
  std::vector<u16> x(tokens * matrix.cols, kOne), bias(matrix.rows, kOne), y(tokens * matrix.rows);
  insist(bitfold_product(&matrix, x.data(), matrix.cols, tokens, bias.data(), y.data(), matrix.rows, nullptr,
                         &context) == BITFOLD_OK,
         "it multiplies");
}

void multiply_groups(const bitfold_matrix& matrix, u64 dice) {
  i64 groups = 1 + dice % matrix.rows;
  while (matrix.rows % groups) --groups;
  const i64 ids[] = {groups - 1, groups, 0};
  std::vector<u16> x(3 * matrix.cols, kOne), y(3 * matrix.rows / groups);
  insist(bitfold_grouped_product(&matrix, groups, ids, 3, x.data(), matrix.cols, 1, nullptr, y.data(), nullptr,
                                 &kOneThread) == BITFOLD_OK,
         "it multiplies by groups");
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  bitfold_matrix matrix;
  if (bitfold_validate(fenced(data, size), size, &matrix) != BITFOLD_OK || !matrix.rows || !matrix.cols) return 0;
  // One reader a run, chosen by the input so that a failure can be replayed.
  const u64 dice = std::hash<std::string_view>()({reinterpret_cast<const char*>(data), size});
  const auto readers = {unpack, look_up, multiply, multiply_groups};
  readers.begin()[dice % readers.size()](matrix, dice / readers.size());
  return 0;
}
