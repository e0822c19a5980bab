#include "opkiln/packed_layout.h"

#include <gtest/gtest.h>

#include "support/harness.h"
#include "support/weights.h"

namespace opkiln::testing {
namespace {

// The words of row 5 in a tile whose column k holds (37 k + 11) mod 2^bits. Saved weights depend
// on these: they can never change while the layout's version is 1.
const std::vector<uint32_t> kFrozenWords[] = {
    {0x0000ffff},
    {0x88887777, 0x88887777},
    {0x88887777, 0x88887777, 0xcccc6666},
    {0x80803b3b, 0x2a2ad5d5, 0xc4c47f7f, 0x6e6e1919},
    {0x80803b3b, 0x2a2ad5d5, 0xc4c47f7f, 0x6e6e1919, 0x6c9349b6},
    {0x80803b3b, 0x2a2ad5d5, 0xc4c47f7f, 0x6e6e1919, 0xe09f09f4, 0x35e09e49},
    {0x80803b3b, 0x2a2ad5d5, 0xc4c47f7f, 0x6e6e1919, 0xe09f09f4, 0x35e09e49, 0x2a56a56a},
    {0x80803b3b, 0x2a2ad5d5, 0xc4c47f7f, 0x6e6e1919, 0xa8538530, 0xfca7ca75, 0x31ec1ec9,
     0x8530631e},
};

TEST(Layout, BytesAreFrozen) {
  for (int bits = 1; bits <= 8; ++bits) {
    Tensor codes = Tensor::full(DType::kUInt8, {6, 32}, 0);
    for (int k = 0; k < 32; ++k) codes.set(5 * 32 + k, (37 * k + 11) % (1 << bits));
    const Tensor tiles =
        run("opkiln::_pack_codes", {{"codes", codes}, {"bits", int64_t{bits}}}).only();
    ASSERT_EQ(tiles.shape(), (std::vector<int64_t>{1, 1, bits, 16}));
    for (int index = 0; index < bits * 16; ++index) {
      EXPECT_EQ(tiles.view.as<uint32_t>()[index],
                index % 16 == 5 ? kFrozenWords[bits - 1][index / 16] : 0)
          << bits << " bits, word " << index;
    }
  }
}

TEST(Layout, EveryCodeComesBack) {
  Random random(3);
  for (int64_t bits = 1; bits <= 8; ++bits) {
    const Tensor codes = Tensor::uniform(DType::kUInt8, {19, 75}, 0, 1 << bits, random);
    Arguments arguments = weight_of(codes, bits, 32, 1);
    Tensor rows(DType::kInt32, {19});
    for (int row = 0; row < 19; ++row) rows.set(row, row);
    arguments.insert({{"indices", rows}, {"dtype", DType::kFloat32}});
    arguments["zero_point"] = int64_t{0};
    EXPECT_EQ(run("opkiln::embedding", arguments).only().values(), codes.values());
  }
}

TEST(Layout, ACodeTooWideIsRefused) {
  const Tensor codes = Tensor::full(DType::kUInt8, {1, 3}, 8);
  EXPECT_EQ(run("opkiln::_pack_codes", {{"codes", codes}, {"bits", int64_t{3}}}).error,
            "codes must be from 0 to 7 at 3 bits, got 8");
}

}  // namespace
}  // namespace opkiln::testing
