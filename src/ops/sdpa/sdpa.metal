#include "kernels/metal/attend.metal.h"

using namespace opkiln;

// As HeadRows in sdpa.h.
struct Rows {
  long first;
  long pitch;

  long at(int row, int d) const { return first + row * pitch + d; }
};

// `layout` is a tensor's number of columns and that of its first head.
inline Rows rows_of(int2 layout, bool is_by_head, long matrix, long length, int head, int size) {
  return {matrix * length * layout.x + layout.y + (is_by_head ? 0 : head * size), layout.x};
}

struct SdpaHead {
  Floats queries;
  Floats keys;
  Floats values;
  Floats mask;
  WritableFloats y;
  Rows query_rows;
  Rows key_rows;
  Rows value_rows;
  Rows y_rows;
  Rows mask_rows;
  int first_row;
  int rows;
  int depth;
  int width;
  int first;
  int end;
  float scale;
  float masked_result;
  bool is_causal;

  float query(int row, int d) const { return queries[query_rows.at(first_row + row, d)]; }
  float key(int at, int d) const { return keys[key_rows.at(at, d)]; }
  float value(int at, int d) const { return values[value_rows.at(at, d)]; }
  float sink() const { return -INFINITY; }

  float score(int row, int at, float dot) const {
    if (is_causal && at > first_row + row) return -INFINITY;
    if (!mask.exists()) return dot * scale;
    const long place = mask_rows.at(first_row + row, at);
    if (mask.dtype != DType::kBool) return dot * scale + mask[place];
    return static_cast<device const uchar*>(mask.data)[place] != 0 ? dot * scale : -INFINITY;
  }

  void write(int row, int d, float sum, float total) const {
    y.set(y_rows.at(first_row + row, d), total == 0.0F ? masked_result : sum / total);
  }
};

// A threadgroup for each tile of queries, head of a sequence and part of the features.
kernel void sdpa(device const void* query, device const void* key, device const void* value,
                 device const void* mask, device void* y, constant ulong& dtypes,
                 constant int2& head_counts, constant int2& lengths, constant int2& sizes,
                 constant int2& query_layout, constant int2& key_layout,
                 constant int2& value_layout, constant int2& mask_counts, constant int& mask_length,
                 constant uint& is_by_head, constant uint& is_causal, constant float& scale,
                 constant float& masked_result, uint3 group [[threadgroup_position_in_grid]],
                 uint index [[thread_index_in_threadgroup]]) {
  threadgroup AttentionPanels panels;
  const DType dtype = dtype_at(dtypes, 0);
  const int own = group.y % head_counts.x;
  const int key_head = own / (head_counts.x / head_counts.y);
  const long batch = group.y / head_counts.x;
  const long matrix = is_by_head != 0 ? batch * head_counts.y + key_head : batch;
  const long mask_matrix = batch % mask_counts.x * mask_counts.y + own % mask_counts.y;
  const int first_row = group.x * kSide;
  const int rows = min(int(kSide), lengths.x - first_row);
  const SdpaHead head = {
      {query, dtype},
      {key, dtype},
      {value, dtype},
      {mask, dtype_at(dtypes, 1)},
      {y, dtype},
      rows_of(query_layout, false, batch, lengths.x, own, sizes.x),
      rows_of(key_layout, is_by_head != 0, matrix, lengths.y, key_head, sizes.x),
      rows_of(value_layout, is_by_head != 0, matrix, lengths.y, key_head, sizes.y),
      rows_of(int2(head_counts.x * sizes.y, 0), false, batch, lengths.x, own, sizes.y),
      {mask_matrix * mask_length * lengths.y, mask_length == 1 ? 0 : lengths.y},
      first_row,
      rows,
      sizes.x,
      sizes.y,
      0,
      is_causal != 0 ? min(first_row + rows, lengths.y) : lengths.y,
      scale,
      masked_result,
      is_causal != 0};
  attend_tile(panels, head, group.z * tiles::kAttentionFeatures, index);
}
