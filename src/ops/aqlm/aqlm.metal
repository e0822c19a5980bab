// aqlm.h says how the weight is stored. Entries are gathered from device memory, through its cache:
// a codebook of 65536 entries is far larger than threadgroup memory.
#include "kernels/metal/matmul.metal.h"

using namespace opkiln;

#define OPKILN_AQLM_PARAMETERS                                                        \
  device const void *codes, device const void *codebooks, device const void *scales,  \
      constant ulong &dtypes, constant int2 &shape, constant int2 &books_and_entries, \
      constant int2 &block
#define OPKILN_AQLM_WEIGHT \
  make_weight(codes, codebooks, scales, dtypes, shape, books_and_entries, block)

struct AqlmWeight {
  device const void* codes;
  bool has_wide_codes;
  Floats codebooks;
  Floats scales;
  int rows;
  int columns;
  int books;
  int entries;
  int out_group;
  int in_group;

  int feature(int column) const { return column; }

  // Where the entry that a block takes from a codebook starts, in rows of in_group values.
  long entry_at(long block, int book) const {
    const long at = block * books + book;
    const int code = has_wide_codes ? static_cast<device const ushort*>(codes)[at]
                                    : static_cast<device const uchar*>(codes)[at];
    return static_cast<long>(book * entries + (code & (entries - 1))) * out_group;
  }

  Span span(int row, int column) const {
    const int block_row = row % out_group;
    const float scale = scales[row / out_group];
    // Stepping through the blocks saves a division for each value.
    long block = static_cast<long>(row / out_group) * (columns / in_group) + column / in_group;
    int within = column % in_group;
    const int width = in_group % 4 == 0 ? 4 : 1;
    Span result = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float4 sums = float4(0.0F);
      for (int part = 0; part < 4 && column + 4 * i + part < columns; part += width) {
        for (int book = 0; book < books; ++book) {
          const long at = (entry_at(block, book) + block_row) * in_group + within;
          if (width == 4) {
            sums += codebooks.four(at);
          } else {
            sums[part] += codebooks[at];
          }
        }
        within += width;
        if (within == in_group) {
          within = 0;
          ++block;
        }
      }
      result.fours[i] = sums * scale;
    }
    return result;
  }
};

inline AqlmWeight make_weight(device const void* codes, device const void* codebooks,
                              device const void* scales, ulong dtypes, int2 shape,
                              int2 books_and_entries, int2 block) {
  return {codes,
          dtype_at(dtypes, 0) == DType::kInt16,
          {codebooks, dtype_at(dtypes, 1)},
          {scales, dtype_at(dtypes, 2)},
          shape.x,
          shape.y,
          books_and_entries.x,
          books_and_entries.y,
          block.x,
          block.y};
}

kernel void aqlm_vector(OPKILN_PRODUCT_PARAMETERS, OPKILN_AQLM_PARAMETERS,
                        uint2 group [[threadgroup_position_in_grid]],
                        uint index [[thread_index_in_threadgroup]]) {
  multiply_vector(OPKILN_PRODUCT, OPKILN_AQLM_WEIGHT, group, index);
}

kernel void aqlm_matrix(OPKILN_PRODUCT_PARAMETERS, OPKILN_AQLM_PARAMETERS,
                        uint2 group [[threadgroup_position_in_grid]],
                        uint index [[thread_index_in_threadgroup]]) {
  threadgroup Panels panels;
  multiply_matrix<false>(panels, OPKILN_PRODUCT, OPKILN_AQLM_WEIGHT, group, index);
}

kernel void aqlm_backward(OPKILN_PRODUCT_PARAMETERS, OPKILN_AQLM_PARAMETERS,
                          uint2 group [[threadgroup_position_in_grid]],
                          uint index [[thread_index_in_threadgroup]]) {
  threadgroup Panels panels;
  multiply_matrix<true>(panels, OPKILN_PRODUCT, OPKILN_AQLM_WEIGHT, group, index);
}
