// Runs the kernel on one thread and on several, and fails unless the bits are equal.
// test_sanitizers.py builds it. Every array is its own allocation, so that an overrun is seen.
#include <xmmintrin.h>

#include <cstdio>
#include <random>

#include "encoder_attention.h"
#include "linear.h"
#include "offloaded.h"

using namespace spec_jax;
using Vector = std::vector<float>;

Vector Random(size_t size, float scale = 1) {
  std::mt19937 engine(size);
  Vector values(size);
  for (float& value : values) value = scale * std::uniform_real_distribution<float>(-1, 1)(engine);
  return values;
}

Vector Multiply(Pool& pool, int64_t rows, int64_t depth, int64_t columns, float scale,
                bool sparse = false) {
  const size_t packed = CeilDiv(columns, kPanel) * kPanel * depth;
  Vector x = Random(rows * depth);
  const Vector matrix = Random(columns * depth, scale);
  const Vector norm = Random(depth), bias = Random(columns), residual = Random(rows * columns);
  Vector floats(packed), out[3] = {residual, residual, residual};
  Pack(matrix.data(), columns, depth, depth, 1, floats.data());
  const std::vector<BFloat16> halves(packed, {0x3f80});
  const std::vector<Quad> quads(packed / depth * CeilDiv(depth, 4), 0x01ff7d80);
  const auto live = std::make_unique<bool[]>(rows);
  for (int64_t row = 0; row < rows; ++row) live[row] = row % 5 != 3;
  Input input{x.data(), live.get(), rows, depth, norm.data(), 1e-6f, norm.data()};
  if (sparse) {
    for (size_t i = 0; i < x.size(); ++i) x[i] *= i % 33 == 0;
    input.norm_scale = input.norm_bias = nullptr;
  }
  Linear(pool, input,
         {{Format::kFloat32, floats.data(), {}, {}, Activation::kNone, {}, out[0].data(), columns},
          {Format::kBFloat16, halves.data(), {}, bias.data(), Activation::kGelu, residual.data(),
           out[1].data(), columns}});
  Linear(pool, input,
         {{Format::kInt8, quads.data(), bias.data(), {}, Activation::kSilu, {}, out[2].data(),
           columns}});
  for (int i : {1, 2}) out[0].insert(out[0].end(), out[i].begin(), out[i].end());
  return out[0];
}

template <typename Number>
Vector WriteAndAttend(Pool& pool, int64_t count, int64_t slots, int64_t size) {
  constexpr int64_t kBatch = 2, kHeads = 4, kCached = 2;
  std::vector<Number> own_keys(kBatch * kCached * slots * size), own_values = own_keys;
  const Cached keys{own_keys.data(), sizeof(Number) == 2}, values{own_values.data(), keys.narrow};
  const Vector fresh = Random(kBatch * count * kCached * size), table = Random(kHeads * 8);
  const int32_t start[] = {0, int32_t(slots - count)};
  Write(pool,
        {kBatch, kCached, slots, size, count, start, fresh.data(), fresh.data(), keys, values});
  Vector query = Random(kBatch * count * kHeads * size), out = query;
  std::vector<uint8_t> buckets(kBatch * count * slots, 7);
  const auto mask = std::make_unique<bool[]>(buckets.size());
  for (size_t i = 0; i < buckets.size(); ++i) mask[i] = i % 7 != 2;
  Attend(pool, {kBatch, count, kHeads, kCached, slots, size, query.data(), keys, values,
                mask.get(), buckets.data(), table.data(), 8, 1, out.data()});
  // The same cache as an encoder's, whose queries are its own tokens.
  const Vector own(kBatch * slots * kHeads * size, 0.5f);
  Vector mixed(own.size());
  std::fill_n(mask.get(), kBatch * slots, true);
  std::fill_n(mask.get() + slots - 70, 70, false);
  AttendToAll(pool, {kBatch, slots, kHeads, kCached, slots, size, own.data(), keys, values,
                     mask.get(), nullptr, nullptr, 0, 1, mixed.data()});
  out.insert(out.end(), mixed.begin(), mixed.end());
  return out;
}

Vector Everything(Pool& pool) {
  _mm_setcsr(_mm_getcsr() | 0x8040);  // As XLA's threads do, flushes denormals to zero.
  Vector all;
  const auto add = [&](const Vector& part) { all.insert(all.end(), part.begin(), part.end()); };
  for (int64_t rows : {1, 7, 199}) add(Multiply(pool, rows, 67, 515, 1));
  add(Multiply(pool, 50, 67, 515, 1, true));
  add(Multiply(pool, 64, 256, 2048, 1.2e-38f * 4));  // Its products are denormal.
  for (int64_t size : {5, 64, 128}) add(WriteAndAttend<float>(pool, 29, 131, size));
  for (int64_t size : {5, 64}) add(WriteAndAttend<BFloat16>(pool, 29, 131, size));
  return all;
}

// Several callers share two buffers, and ask for the matrices in changing orders.
bool DiskEqualsMemory(Pool& pool) {
  constexpr int64_t kRows = 3, kDepth = 67, kColumns = 515, kMatrices = 3;
  const int64_t panels = CeilDiv(kColumns, kPanel), floats = panels * kPanel * kDepth;
  const Vector x = Random(kRows * kDepth), weights = Random(kMatrices * floats);
  const Vector residual = Random(kRows * kColumns);
  std::FILE* file = std::tmpfile();
  std::fwrite(weights.data(), 4, weights.size(), file);
  std::fflush(file);
  std::vector<MatrixInFile> places;
  for (int i = 0; i < kMatrices; ++i) places.push_back({4 * i * floats, panels, 256 * kDepth, 0});
  OffloadedMatrices matrices;
  int32_t handles[kMatrices];
  matrices.Add(dup(fileno(file)), "", places, 10 * kDiskBlock, 2, handles);
  std::fclose(file);
  std::atomic<bool> equal{true};
  const auto call = [&](int seed) {
    const bool live[kRows] = {true, false, true};
    std::mt19937 engine(seed);
    for (int turn = 0; turn < 20; ++turn) {
      const int i = engine() % kMatrices;
      Vector out[2] = {residual, residual};
      Product product{Format::kFloat32, &weights[i * floats], {}, {}, Activation::kGelu,
                      residual.data(), out[0].data(), kColumns};
      Linear(pool, {x.data(), live, kRows, kDepth}, {product});
      product.panels = nullptr, product.output = out[1].data();
      LinearFromDisk(pool, {x.data(), live, kRows, kDepth}, product, matrices.Find(handles[i]));
      if (out[0] != out[1]) equal = false;
    }
  };
  std::thread other(call, 1);
  call(2);
  other.join();
  for (int32_t handle : handles) matrices.Forget(handle);
  return equal;
}

Pool *alone, *shared;  // Their threads outlive main().

int main() {
  alone = new Pool(1), shared = new Pool(4);  // Before any thread flushes denormals.
  if (!DiskEqualsMemory(*shared)) return std::puts("other bits from disk");
  const Vector expected = Everything(*alone);
  Vector found[2];
  std::thread other([&] { found[1] = Everything(*shared); });  // Two callers contend for the pool.
  found[0] = Everything(*shared);
  other.join();
  for (const Vector& each : {found[0], found[1], Everything(*shared)}) {
    if (std::memcmp(each.data(), expected.data(), 4 * each.size())) return std::puts("other bits");
  }
}
