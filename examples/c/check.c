/* Decodes the matrices of a folder written by `bitfold pack`, compares them bit for bit with the bf16 checkpoint, and
 * multiplies by each. Exits with 0 if all is well, 1 for a mismatch or a damaged pack, and 2 for any other problem. */
#include <bitfold.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "common.h"
#include "device.h"
#include "safetensors.h"

static const char usage[] = "usage: check [--cpu | --gpu N] PACKED SOURCE [TENSOR...]\n";

enum { TOKENS = 3, SLICE_BYTES = 64 << 20 };

static void must(bitfold_status status) {
  if (status != BITFOLD_OK) DIE("%s: %s", bitfold_status_text(status), bitfold_last_error());
}

/* A checkpoint's tensors need not be aligned. */
static uint16_t bits_at(const void* values, int64_t index) {
  uint16_t bits;
  memcpy(&bits, (const char*)values + 2 * index, 2);
  return bits;
}

static double value_at(const void* values, int64_t index) {
  const uint32_t bits = (uint32_t)bits_at(values, index) << 16;
  float value;
  memcpy(&value, &bits, 4);
  return value;
}

/* Unpacks a range of rows at a time, so that no whole bf16 copy is needed. */
static int weights_match(const bitfold_matrix* matrix, const Tensor* source) {
  const int64_t cols = matrix->cols, slice_rows = SLICE_BYTES / 2 / cols + 1;
  const size_t slice_bytes = 2 * cols * (slice_rows < matrix->rows ? slice_rows : matrix->rows);
  uint16_t *slice = device_allocate(slice_bytes, NULL), *decoded = resize(NULL, slice_bytes);
  int equal = 1;
  for (int64_t first = 0; equal && first < matrix->rows; first += slice_rows) {
    const int64_t count = matrix->rows - first < slice_rows ? matrix->rows - first : slice_rows;
    must(bitfold_unpack(matrix, first, count, slice, NULL));
    device_read(decoded, slice, 2 * count * cols);
    for (int64_t i = 0; equal && i < count * cols; i++) {
      const uint16_t expected = bits_at(source->data, first * cols + i);
      if (decoded[i] == expected) continue;
      printf("%s: row %" PRId64 ", column %" PRId64 " decodes to 0x%04X, and the source has 0x%04X\n", source->name,
             first + i / cols, i % cols, decoded[i], expected);
      equal = 0;
    }
  }
  device_free(slice);
  free(decoded);
  return equal;
}

static void multiply(const bitfold_matrix* matrix, const uint16_t* x, uint16_t* y) {
  bitfold_plan plan;
  must(bitfold_plan_product(matrix, TOKENS, NULL, &plan));
  bitfold_context context = {0}; /* the default stream */
  context.workspace_bytes = plan.workspace_bytes;
  context.workspace = device_allocate(plan.workspace_bytes, NULL);
  uint16_t* device_x = device_allocate(2 * TOKENS * matrix->cols, x);
  uint16_t* device_y = device_allocate(2 * TOKENS * matrix->rows, NULL);
  must(bitfold_product(matrix, device_x, matrix->cols, TOKENS, NULL, device_y, matrix->rows, NULL, &context));
  device_read(y, device_y, 2 * TOKENS * matrix->rows);
  device_free(device_y);
  device_free(device_x);
  device_free(context.workspace);
}

/* Each result must be within one bf16 step, plus 2^-18 of the sum of |x w|, of a sum in double precision. */
static int product_matches(const bitfold_matrix* matrix, const Tensor* source) {
  const int64_t rows = matrix->rows, cols = matrix->cols;
  uint16_t *x = resize(NULL, 2 * TOKENS * cols), *y = resize(NULL, 2 * TOKENS * rows);
  for (int64_t i = 0; i < TOKENS * cols; i++) x[i] = ((uint32_t)i * 2654435761u >> 16 & 0x81FF) | 0x3E00;
  multiply(matrix, x, y);
  int close = 1;
  for (int64_t i = 0; close && i < TOKENS * rows; i++) {
    double sum = 0, magnitude = 0;
    for (int64_t k = 0; k < cols; k++) {
      const double term = value_at(x, i / rows * cols + k) * value_at(source->data, i % rows * cols + k);
      sum += term;
      magnitude += fabs(term);
    }
    /* Beyond these ends fp32 overflows or underflows, and double does not. */
    if (!(magnitude < 0x1p127) || fabs(value_at(y, i) - sum) <= fabs(sum) * 0x1p-7 + magnitude * 0x1p-18 + 0x1p-100)
      continue;
    printf("%s: output %" PRId64 " of the product is %g, not %g\n", source->name, i, value_at(y, i), sum);
    close = 0;
  }
  free(y);
  free(x);
  return close;
}

static int matrix_matches(const Tensor* packed, const Tensor* source, int device) {
  bitfold_matrix matrix;
  const bitfold_status status = bitfold_validate(packed->data, packed->bytes, &matrix);
  if (status != BITFOLD_OK) {
    printf("%s: %s: %s\n", packed->name, bitfold_status_text(status), bitfold_last_error());
    return 0;
  }
  if (2 * (uint64_t)(matrix.rows * matrix.cols) != source->bytes) {
    printf("%s: the pack and the source differ in size\n", packed->name);
    return 0;
  }
  if (source->bytes == 0) return 1;
  void* copy = device_allocate(packed->bytes, packed->data);
  matrix.data = copy;
  matrix.device = device;
  const int matches = weights_match(&matrix, source) && product_matches(&matrix, source);
  device_free(copy);
  return matches;
}

/* Takes the device's option off the arguments. Without one, the first GPU serves if it can. */
static int choose_device(char*** arguments, bitfold_device_info* info) {
  char** at = *arguments;
  if (at[0] && !strcmp(at[0], "--cpu")) {
    *arguments += 1;
    return BITFOLD_HOST;
  }
  if (at[0] && at[1] && !strcmp(at[0], "--gpu")) {
    if (!at[1][0] || strlen(at[1]) > 4 || at[1][strspn(at[1], "0123456789")]) DIE("--gpu takes a number, such as 0");
    *arguments += 2;
    must(bitfold_get_device_info(atoi(at[1]), info));
    return atoi(at[1]);
  }
  return bitfold_get_device_info(0, info) == BITFOLD_OK && info->supported ? 0 : BITFOLD_HOST;
}

int main(int argc, char** argv) {
  char** arguments = argv + (argc > 0);
  bitfold_device_info info;
  const int device = choose_device(&arguments, &info);
  if (!arguments[0] || !arguments[1] || arguments[0][0] == '-') return fputs(usage, stderr), 2;
  const Checkpoint packed = open_checkpoint(arguments[0]), source = open_checkpoint(arguments[1]);
  char** names = arguments + 2;
  for (char** name = names; *name; name++) {
    if (!find_tensor(&packed, *name, "")) DIE("%s has no tensor %s", arguments[0], *name);
  }
  device_open(device);

  size_t matrices = 0, others = 0, failures = 0;
  for (size_t i = 0; i < packed.count; i++) {
    const Tensor *stored = &packed.tensors[i], *original = find_tensor(&source, stored->name, stored->file);
    int wanted = !*names;
    for (char** name = names; *name; name++) wanted |= !strcmp(*name, stored->name);
    if (!wanted) continue;
    if (!original) DIE("%s has no tensor %s: is it the source of %s?", arguments[1], stored->name, arguments[0]);
    if (!strcmp(stored->dtype, "U8") && !strcmp(original->dtype, "BF16")) {
      matrices++;
      failures += !matrix_matches(stored, original, device);
    } else {
      others++;
      if (stored->bytes == original->bytes && !memcmp(stored->data, original->data, stored->bytes)) continue;
      printf("%s: stored unpacked, and differs from the source\n", stored->name);
      failures++;
    }
  }
  if (!matrices && !*names) DIE("nothing in %s is a pack of a bf16 tensor in %s", arguments[0], arguments[1]);
  printf("%zu packed matrices and %zu other tensors checked on %s: %zu wrong\n", matrices, others,
         device == BITFOLD_HOST ? "the CPU" : info.name, failures);
  return failures > 0;
}
