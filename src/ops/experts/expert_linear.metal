// A pair is a token with one of its experts: an element of `experts`, and a row of y. An index out
// of range counts as one more expert, whose products are zeros.
#include "quant/metal/products.metal.h"

using namespace opkiln;

// `layout` holds the number of experts, and the pairs that share a row of x.
#define OPKILN_EXPERT_PARAMETERS \
  OPKILN_PRODUCT_PARAMETERS, device const long *experts, constant int2 &layout

inline int expert_of(device const long* experts, long pair, int count) {
  return experts[pair] >= 0 && experts[pair] < count ? static_cast<int>(experts[pair]) : count;
}

// The product of one expert. With a list, its token i is the pair list[i].
struct ExpertProduct {
  Product all;
  device const int* list;
  bool has_list;
  bool exists;
  int first_row;
  int pairs_per_input;
  long tokens;
  int inputs;
  int outputs;

  ExpertProduct(Product all, int expert, int2 layout)
      : all(all),
        list(nullptr),
        has_list(false),
        exists(expert < layout.x),
        first_row(expert < layout.x ? expert * all.outputs : 0),
        pairs_per_input(layout.y),
        tokens(all.tokens),
        inputs(all.inputs),
        outputs(all.outputs) {}

  long pair(long token) const { return has_list ? list[token] : token; }

  float4 four_inputs(long token, int input) const {
    return token < tokens ? all.four_inputs(pair(token) / pairs_per_input, input) : float4(0.0F);
  }

  Span span(long token, int input) const { return all.span(pair(token) / pairs_per_input, input); }

  void finish(long token, int output, float sum) const {
    if (token >= tokens || output >= outputs) return;
    const float bias = all.biases.exists() ? all.biases[first_row + output] : 0.0F;
    all.y.set(pair(token) * outputs + output, exists ? sum + bias : 0.0F);
  }
};

struct ExpertWeight {
  PackedWeight all;
  int first_row;
  int rows;
  int columns;

  Span span(int row, int column) const { return all.span(first_row + row, column); }
  int feature(int column) const { return column; }
};

// For a few tokens: a threadgroup takes one pair and 16 rows.
template <int Bits, bool HasLevels>
kernel void pair_vector(OPKILN_EXPERT_PARAMETERS, OPKILN_PACKED_WEIGHT_PARAMETERS,
                        uint2 group [[threadgroup_position_in_grid]],
                        uint2 threads [[threads_per_threadgroup]],
                        uint index [[thread_index_in_threadgroup]]) {
  threadgroup PartialSums partial;
  const ExpertProduct product(OPKILN_PRODUCT, expert_of(experts, group.x, layout.x), layout);
  multiply_row_tile<Bits, HasLevels>(partial, product, OPKILN_PACKED_WEIGHT, product.first_row,
                                     group, threads.x, index);
}

OPKILN_EACH_WIDTH(pair_vector)

// A counting sort, with a SIMD group for each expert. Its pairs end at ends[expert].
kernel void group_pairs(device const long* experts, device int* pairs, device int* ends,
                        constant int2& counts, uint group [[threadgroup_position_in_grid]],
                        uint lane [[thread_index_in_threadgroup]]) {
  threadgroup int found[tiles::kLanes];
  const int expert = group;
  const long share = (static_cast<long>(counts.y) + tiles::kLanes - 1) / tiles::kLanes;
  const long end = min((lane + 1) * share, static_cast<long>(counts.y));
  int earlier = 0;
  int own = 0;
  for (long pair = lane * share; pair < end; ++pair) {
    earlier += expert_of(experts, pair, counts.x) < expert;
    own += expert_of(experts, pair, counts.x) == expert;
  }
  found[lane] = own;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  int next = simd_sum(earlier);
  for (uint other = 0; other < lane; ++other) next += found[other];
  for (long pair = lane * share; pair < end; ++pair) {
    if (expert_of(experts, pair, counts.x) == expert) pairs[next++] = static_cast<int>(pair);
  }
  if (lane == tiles::kLanes - 1) ends[expert] = next;
}

// A threadgroup takes one expert and 64 of its rows, for all of its pairs.
kernel void expert_matrix(OPKILN_EXPERT_PARAMETERS, OPKILN_PACKED_WEIGHT_PARAMETERS,
                          device const int* pairs, device const int* ends,
                          uint2 group [[threadgroup_position_in_grid]],
                          uint index [[thread_index_in_threadgroup]]) {
  threadgroup Panels panels;
  ExpertProduct product(OPKILN_PRODUCT, group.x, layout);
  const int first = group.x == 0 ? 0 : ends[group.x - 1];
  product.list = pairs + first;
  product.has_list = true;
  product.tokens = ends[group.x] - first;
  const ExpertWeight weight = {OPKILN_PACKED_WEIGHT, product.first_row, product.outputs,
                               product.inputs};
  for (uint tile = 0; tile * tiles::kMatrixTokens < product.tokens; ++tile) {
    multiply_matrix<false>(panels, product, weight, uint2(tile, group.y), index);
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
}

// With `has_own_orders`, the weight's permutation has a row for each expert.
kernel void prepare_pair(device const void* x, device float* prepared, constant ulong& dtypes,
                         device const long* experts, constant int2& layout, constant int& rounds,
                         constant int& has_own_orders, OPKILN_PACKED_WEIGHT_PARAMETERS,
                         uint pair [[threadgroup_position_in_grid]],
                         uint index [[thread_index_in_threadgroup]]) {
  threadgroup Extremes slots;
  PackedWeight weight = OPKILN_PACKED_WEIGHT;
  const long columns = weight.columns;
  if (has_own_orders != 0) {
    weight.permutation += expert_of(experts, pair, layout.x) % layout.x * columns;
  }
  prepare_row(slots, {x, dtype_at(dtypes, 0)}, pair / layout.y * columns, prepared, pair * columns,
              weight, rounds, index);
}
