// A few tokens read the plain rows directly. For more, packing them first costs less than it saves.
#include "ops/int4mv/int4mv.h"
#include "quant/cuda/decode.cuh"
#include "quant/cuda/matmul.cuh"

namespace opkiln::ops {
namespace {

using namespace quant::gpu;
using quant::kTileColumns;
using quant::kTileRows;

constexpr int kMostTokensToDecode = 32;
constexpr int kTileBytes = kTileColumns / 2;
constexpr int kPackThreads = 256;

// The plain rows as a Source for decode.cuh.
struct PlainRows {
  struct Codes {
    uint4 rows[2];
  };

  static constexpr bool kIsSymmetric = false;
  static constexpr bool kHasLevels = false;
  static constexpr bool kIsLight = false;
  static constexpr bool kPairsAreApart = true;

  const uint8_t* bytes;
  const void* scales_and_zeros;
  int rows;
  int row_bytes;
  int groups;
  int row_tiles;
  int column_tiles;
  GroupForm form;

  explicit PlainRows(const Int4mvArgs& args)
      : bytes(args.b.as<uint8_t>()),
        scales_and_zeros(args.scales_and_zeros.data),
        rows(static_cast<int>(args.b.size(0))),
        row_bytes(static_cast<int>(args.b.size(1))),
        groups(static_cast<int>(args.scales_and_zeros.size(0))),
        row_tiles(static_cast<int>(ceil_div(rows, kTileRows))),
        column_tiles(static_cast<int>(ceil_div(row_bytes, kTileBytes))),
        form(args.scales_and_zeros.dtype, static_cast<int>(args.group_size), groups, 8) {}

  // The rows that a last tile lacks repeat the last one.
  __device__ int64_t row(int row_tile, int within) const {
    return min(row_tile * kTileRows + within, rows - 1);
  }

  __device__ const uint4* tile(int row_tile, int within, int column_tile) const {
    return reinterpret_cast<const uint4*>(bytes + row(row_tile, within) * row_bytes) + column_tile;
  }

  __device__ Codes load(int row_tile, int column_tile, int g) const {
    return {{load_once(tile(row_tile, 2 * g, column_tile)),
             load_once(tile(row_tile, 2 * g + 1, column_tile))}};
  }

  template <class T>
  __device__ static uint32_t pair(const Codes& codes, int row, int s, int j) {
    return nibble_pair<T>(word_of(codes.rows[row], s), j);
  }

  __device__ static constexpr int place(int /*s*/, int j) { return j % 2; }

  __device__ uint2 stored_group(int row_tile, int within, int step, DType dtype) const {
    return load_stored_pair(scales_and_zeros, dtype,
                            int64_t{form.group_of(step)} * rows + row(row_tile, within));
  }

  __device__ PlainGroups plain_groups(int row_tile, int step, int g) const {
    const uint32_t upper = stored_group(row_tile, 2 * g, step, DType::kFloat16).x;
    const uint32_t lower = stored_group(row_tile, 2 * g + 1, step, DType::kFloat16).x;
    return {__byte_perm(upper, lower, 0x5410), __byte_perm(upper, lower, 0x7632), form.zero_points};
  }

  __device__ ExactGroups exact_groups(int row_tile, int step, int g) const {
    const DType dtype = form.scale_dtype;
    const float2 upper = widen_stored_pair(stored_group(row_tile, 2 * g, step, dtype), dtype);
    const float2 lower = widen_stored_pair(stored_group(row_tile, 2 * g + 1, step, dtype), dtype);
    return {{upper.x, lower.x}, {upper.y, lower.y}, form.zero_points};
  }

  __device__ void prefetch_start(int row_tile, int tiles, int lane) const {
    if (lane < kTileRows) prefetch(tile(row_tile, lane, 0), tiles * kTileBytes);
  }
};

// Line j takes byte j of each word: the low nibbles, then the high ones.
__device__ uint32_t make_line(const uint32_t (&words)[4], int j) {
  const uint32_t selector = 0x40 + 0x11 * j;
  const uint32_t bytes = __byte_perm(__byte_perm(words[0], words[1], selector),
                                     __byte_perm(words[2], words[3], selector), 0x5410);
  const uint32_t swapped = (bytes ^ bytes >> 4) & 0x00f000f0U;  // The middle nibbles of each half.
  return __byte_perm(bytes ^ swapped ^ swapped << 4, 0, 0x3120);
}

// Each thread packs one row of one tile, or one group of one row. Tiles and groups each number
// under 2^32, since the weight fits in memory.
struct PackPlace {
  unsigned unit;
  int row_tile;
  int index;  // Among the row's tiles or groups.
  int within;

  __device__ explicit PackPlace(unsigned units_per_row)
      : unit(blockIdx.x * (kPackThreads / kTileRows) + threadIdx.x / kTileRows),
        row_tile(unit / units_per_row),
        index(unit % units_per_row),
        within(threadIdx.x % kTileRows) {}
};

__global__ void __launch_bounds__(kPackThreads)
    pack_rows(const PlainRows plain, bool is_vector, uint32_t* codes) {
  await_earlier_kernels();
  const auto [tile, row_tile, column_tile, within] = PackPlace(plain.column_tiles);
  if (row_tile >= plain.row_tiles) return;

  uint32_t words[4] = {};
  if (is_vector) {
    const uint4 loaded = *plain.tile(row_tile, within, column_tile);
#pragma unroll
    for (int s = 0; s < 4; ++s) words[s] = word_of(loaded, s);
  } else {
    const uint8_t* row = plain.bytes + plain.row(row_tile, within) * plain.row_bytes;
#pragma unroll
    for (int i = 0; i < kTileBytes; ++i) {
      const int at = column_tile * kTileBytes + i;
      if (at < plain.row_bytes) words[i / 4] |= uint32_t{row[at]} << (8 * (i % 4));
    }
  }
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    codes[(int64_t{tile} * 4 + j) * kTileRows + within] = make_line(words, j);
  }
}

__global__ void __launch_bounds__(kPackThreads)
    pack_groups(const PlainRows plain, void* scales, void* offsets) {
  await_earlier_kernels();
  const auto [unit, row_tile, group, within] = PackPlace(plain.groups);
  if (row_tile >= plain.row_tiles) return;
  const int64_t item = int64_t{unit} * kTileRows + within;
  const int64_t at = 2 * (int64_t{group} * plain.rows + plain.row(row_tile, within));
  const DType dtype = plain.form.scale_dtype;
  store_float(scales, dtype, item, load_float(plain.scales_and_zeros, dtype, at));
  store_float(offsets, dtype, item, load_float(plain.scales_and_zeros, dtype, at + 1));
}

Status pack_and_multiply(const Queue& queue, const Int4mvArgs& args, const PlainRows& plain,
                         bool is_vector) {
  const int64_t rows = int64_t{plain.row_tiles} * kTileRows;
  quant::PackedWeightArgs packed;
  packed.out_features = plain.rows;
  packed.in_features = args.a.size(-1);
  packed.bits = 4;
  packed.group_size = args.group_size;
  const auto allocate = [&](TensorView& array, DType dtype, int units, int unit_elements) {
    char* data = nullptr;
    OPKILN_TRY(queue.context.scratch(data, rows * units * unit_elements * size_of(dtype)));
    array.data = data;
    array.dtype = dtype;
    array.sizes[1] = units;
    return Status::success();
  };
  OPKILN_TRY(allocate(packed.codes, DType::kInt32, plain.column_tiles, 4));
  OPKILN_TRY(allocate(packed.scales, plain.form.scale_dtype, plain.groups, 1));
  OPKILN_TRY(allocate(packed.offsets.emplace(), plain.form.scale_dtype, plain.groups, 1));

  const auto for_each_row = [&](int units) {
    return Launch{static_cast<unsigned>(ceil_div(rows * units, kPackThreads)), kPackThreads};
  };
  OPKILN_TRY(queue.launch(for_each_row(plain.column_tiles), pack_rows, plain, is_vector,
                          packed.codes.as<uint32_t>()));
  OPKILN_TRY(queue.launch(for_each_row(plain.groups), pack_groups, plain, packed.scales.data,
                          packed.offsets->data));
  return matmul(queue.context, args.a, quant::PackedWeight(packed), std::nullopt,
                quant::Activations::kFloat, args.c);
}

Status int4mv_cuda(const Int4mvArgs& args, Context& context) {
  if (args.c.numel() == 0) return Status::success();
  Queue queue{context};
  OPKILN_TRY(current_features(queue.features));
  const PlainRows plain(args);
  const TensorView& a = args.a;
  const bool is_vector = plain.row_bytes % kTileBytes == 0 && is_aligned(plain.bytes);
  const bool can_decode = is_vector && plain.row_bytes > 0 && is_aligned(a.data) &&
                          is_aligned(plain.scales_and_zeros, 2 * size_of(plain.form.scale_dtype)) &&
                          (a.dtype == DType::kFloat32 || plain.form.fits(a.dtype));
  if (!can_decode || a.rows() > kMostTokensToDecode)
    return pack_and_multiply(queue, args, plain, is_vector);
  const auto tokens = static_cast<int>(a.rows());
  return decode(queue, plain, {a.data, a.dtype, tokens, static_cast<int>(a.size(-1))},
                {args.c.data, args.c.dtype, tokens, plain.rows});
}

}  // namespace

OPKILN_KERNELS(int4mv, Int4mvArgs) { op.kernel(Device::kCuda, int4mv_cuda); }

}  // namespace opkiln::ops
