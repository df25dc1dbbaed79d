// What XLA and the loader call. hardware/kernel/calls.py is the other side, and checks shapes.
#include <algorithm>
#include <cstddef>
#include <type_traits>

#include "attention.h"
#include "encoder_attention.h"
#include "linear.h"
#include "offloaded.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace spec_jax {
namespace {

using Any = ffi::AnyBuffer;
using F32 = ffi::Buffer<ffi::F32>;
using Mask = ffi::Buffer<ffi::PRED>;
using F32Result = ffi::ResultBuffer<ffi::F32>;

Pool* pool = nullptr;  // Never destroyed: its threads outlive main().
OffloadedMatrices* const offloaded = new OffloadedMatrices;  // Likewise.

// An operand that is left out arrives as an empty array.
template <typename Buffer>
auto* DataOrNull(const Buffer& buffer) {
  return buffer.element_count() ? buffer.typed_data() : nullptr;
}

// Keys or values in bfloat16 are held as integers, as weights are.
Cached CacheIn(const Any& buffer) {
  return {buffer.untyped_data(), buffer.element_type() == ffi::U16};
}

// `matrices` holds panels, scales and bias for each output. The activation and the residual are
// the first output's. For a matrix on disk, its handle stands in place of its panels.
ffi::Error LinearCall(F32 x, Mask live, F32 norm_scale, F32 norm_bias, F32 residual,
                      ffi::RemainingArgs matrices, ffi::RemainingRets outputs, float epsilon,
                      int32_t activation) {
  const Input input{x.typed_data(), live.typed_data(), int64_t(live.element_count()),
                    x.dimensions().back(), DataOrNull(norm_scale), epsilon, DataOrNull(norm_bias)};
  std::vector<Product> floats, integers;  // Those in memory.
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Any panels = *matrices.get<Any>(3 * i);
    F32Result output = *outputs.get<F32>(i);
    const Format format = panels.element_type() == ffi::F32   ? Format::kFloat32
                          : panels.element_type() == ffi::U16 ? Format::kBFloat16
                          : panels.element_type() == ffi::S16 ? Format::kFloat16
                                                              : Format::kInt8;
    const Product product{format, panels.untyped_data(), DataOrNull(*matrices.get<F32>(3 * i + 1)),
                          DataOrNull(*matrices.get<F32>(3 * i + 2)),
                          i == 0 ? Activation(activation) : Activation::kNone,
                          i == 0 ? DataOrNull(residual) : nullptr, output->typed_data(),
                          output->dimensions().back()};
    if (panels.element_type() != ffi::S32) {
      (format == Format::kInt8 ? integers : floats).push_back(product);
      continue;
    }
    const OffloadedMatrix matrix = offloaded->Find(*static_cast<const int32_t*>(product.panels));
    if (const std::string failure = LinearFromDisk(*pool, input, product, matrix); failure != "") {
      return ffi::Error::Internal(failure);
    }
  }
  if (!floats.empty()) Linear(*pool, input, floats);
  if (!integers.empty()) Linear(*pool, input, integers);
  return ffi::Error::Success();
}

ffi::Error NormalizeCall(F32 x, F32 scale, F32 bias, F32Result output, float epsilon) {
  const int64_t depth = x.dimensions().back(), rows = x.element_count() / depth;
  const Input input{x.typed_data(), {}, rows, depth, scale.typed_data(), epsilon, DataOrNull(bias)};
  std::vector<float> staged(depth + kLanes);  // StageRow writes whole vectors.
  for (int64_t row = 0; row < rows; ++row) {
    StageRow(input, row, 1, staged.data());
    std::copy_n(staged.data(), depth, output->typed_data() + row * depth);
  }
  return ffi::Error::Success();
}

ffi::Error AttendCall(F32 query, Any keys, Any values, Mask mask, ffi::Buffer<ffi::U8> buckets,
                      F32 bias_table, F32Result output, float scale) {
  const auto cache = keys.dimensions();
  const auto attend = mask.dimensions().size() == 2 ? AttendToAll : Attend;
  attend(*pool, {cache[0], query.dimensions()[1], query.dimensions()[2] / cache[3], cache[1],
                 cache[2], cache[3], query.typed_data(), CacheIn(keys), CacheIn(values),
                 mask.typed_data(), DataOrNull(buckets), bias_table.typed_data(),
                 bias_table.dimensions().back(), scale, output->typed_data()});
  return ffi::Error::Success();
}

// The results are the two caches themselves.
ffi::Error WriteCall(Any, Any, F32 new_keys, F32 new_values, ffi::Buffer<ffi::S32> start,
                     ffi::Result<Any> keys, ffi::Result<Any> values) {
  const auto cache = keys->dimensions();
  const int64_t batch = cache[0], heads = cache[1], slots = cache[2], size = cache[3];
  const int64_t count = new_keys.dimensions()[1];
  for (int64_t b = 0; b < batch; ++b) {
    if (start.typed_data()[b] < 0 || start.typed_data()[b] + count > slots) {
      return ffi::Error::InvalidArgument("a block does not fit in the attention cache");
    }
  }
  Write(*pool, {batch, heads, slots, size, count, start.typed_data(), new_keys.typed_data(),
                new_values.typed_data(), CacheIn(*keys), CacheIn(*values)});
  return ffi::Error::Success();
}

// Each of the first `count` rows of `copies` is a row to read, a row to write, and the slots to
// copy. `caches` holds those to write to, which are also the results, and then those to read.
ffi::Error CopyRowsCall(ffi::Buffer<ffi::S32> copies, ffi::Buffer<ffi::S32> count,
                        ffi::RemainingArgs caches, ffi::RemainingRets results) {
  const int64_t entries = std::min<int64_t>(*count.typed_data(), copies.dimensions()[0]);
  for (size_t i = 0; i < results.size(); ++i) {
    const Any from = *caches.get<Any>(results.size() + i), to = **results.get<Any>(i);
    const auto source = from.dimensions(), destination = to.dimensions();
    const int64_t heads = source[1], size = source[3] * ffi::ByteWidth(from.element_type());
    const char* read = static_cast<const char*>(from.untyped_data());
    char* written = static_cast<char*>(to.untyped_data());
    for (const int32_t* copy = copies.typed_data(); copy < copies.typed_data() + 3 * entries;
         copy += 3) {
      if (copy[0] < 0 || copy[0] >= source[0] || copy[1] < 0 || copy[1] >= destination[0]) {
        return ffi::Error::InvalidArgument("a row to copy is outside its batch");
      }
      const int64_t slots = std::clamp<int64_t>(copy[2], 0, std::min(source[2], destination[2]));
      for (int64_t head = 0; head < heads; ++head) {
        std::copy_n(read + (copy[0] * heads + head) * source[2] * size, slots * size,
                    written + (copy[1] * heads + head) * destination[2] * size);
      }
    }
  }
  return ffi::Error::Success();
}

// Leaves its results unwritten: pages of a cache that no token reaches are then never touched.
ffi::Error AllocateCall(ffi::RemainingRets) { return ffi::Error::Success(); }

// The result is the first operand itself. The second is there only for XLA to wait for.
ffi::Error AfterCall(Any, Any, ffi::Result<Any>) { return ffi::Error::Success(); }

}  // namespace
}  // namespace spec_jax

using spec_jax::Any;
using spec_jax::F32;
using spec_jax::Mask;

XLA_FFI_DEFINE_HANDLER_SYMBOL(spec_jax_linear, spec_jax::LinearCall,
                              ffi::Ffi::Bind().Arg<F32>().Arg<Mask>().Arg<F32>().Arg<F32>()
                                  .Arg<F32>().RemainingArgs().RemainingRets()
                                  .Attr<float>("epsilon").Attr<int32_t>("activation"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(spec_jax_normalize, spec_jax::NormalizeCall,
                              ffi::Ffi::Bind().Arg<F32>().Arg<F32>().Arg<F32>().Ret<F32>()
                                  .Attr<float>("epsilon"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(spec_jax_attend, spec_jax::AttendCall,
                              ffi::Ffi::Bind().Arg<F32>().Arg<Any>().Arg<Any>().Arg<Mask>()
                                  .Arg<ffi::Buffer<ffi::U8>>().Arg<F32>().Ret<F32>()
                                  .Attr<float>("scale"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(spec_jax_write, spec_jax::WriteCall,
                              ffi::Ffi::Bind().Arg<Any>().Arg<Any>().Arg<F32>().Arg<F32>()
                                  .Arg<ffi::Buffer<ffi::S32>>().Ret<Any>().Ret<Any>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(spec_jax_copy_rows, spec_jax::CopyRowsCall,
                              ffi::Ffi::Bind().Arg<ffi::Buffer<ffi::S32>>()
                                  .Arg<ffi::Buffer<ffi::S32>>().RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER_SYMBOL(spec_jax_allocate, spec_jax::AllocateCall,
                              ffi::Ffi::Bind().RemainingRets());
XLA_FFI_DEFINE_HANDLER_SYMBOL(spec_jax_after, spec_jax::AfterCall,
                              ffi::Ffi::Bind().Arg<Any>().Arg<Any>().Ret<Any>());

extern "C" void spec_jax_start(int threads) {
  if (!spec_jax::pool) spec_jax::pool = new spec_jax::Pool(threads);
}

// Four int8 weights of a column are packed as one item of four bytes.
extern "C" void spec_jax_pack(const void* from, int64_t columns, int64_t depth, int64_t across,
                              int64_t down, int64_t bytes, void* panels) {
  const auto pack = [&](auto* to) {
    spec_jax::Pack(static_cast<const std::remove_pointer_t<decltype(to)>*>(from), columns, depth,
                   across / bytes, down / bytes, to);
  };
  if (bytes == 4) pack(static_cast<uint32_t*>(panels));
  if (bytes == 2) pack(static_cast<uint16_t*>(panels));
}

// Takes over `file`. `matrices` has a `MatrixInFile` for each, and `handles` gets its handle.
extern "C" void spec_jax_offload(int file, const char* path, const spec_jax::MatrixInFile* matrices,
                                 int64_t count, int64_t piece_bytes, int64_t buffers,
                                 int32_t* handles) {
  spec_jax::offloaded->Add(file, path, {matrices, matrices + count}, piece_bytes, buffers, handles);
}

extern "C" void spec_jax_forget(int32_t handle) { spec_jax::offloaded->Forget(handle); }

// Zero if this processor runs the vector code of every weight format, and gets the right sums.
extern "C" int spec_jax_self_test() {
  using namespace spec_jax;
  // The pairs of inputs and the int8 weights are the largest there can be, and round to themselves.
  std::vector<float> x(kChunk, 63.f);
  for (int k = 0; k < kChunk; k += 2) x[k] = 64.f;
  const std::vector<float> floats(kChunk * kPanel, 127.f);
  const std::vector<BFloat16> halves(floats.size(), {0x42fe});
  const std::vector<Quad> quads(floats.size() / 4, 0xffffffff);
  const std::vector<Float16> narrow(floats.size(), {0x57f0});
  float out[4][kPanel];
  const bool live = true;
  Pool alone(1);
  Linear(alone, {x.data(), &live, 1, kChunk},
         {{Format::kFloat32, floats.data(), {}, {}, Activation::kSilu, {}, out[0], kPanel},
          {Format::kBFloat16, halves.data(), {}, {}, Activation::kGelu, {}, out[1], kPanel},
          {Format::kFloat16, narrow.data(), {}, {}, Activation::kExactGelu, {}, out[3], kPanel}});
  Linear(alone, {x.data(), &live, 1, kChunk},
         {{Format::kInt8, quads.data(), {}, {}, Activation::kRelu, {}, out[2], kPanel}});
  int wrong = 0;
  for (const auto& row : out) wrong += kPanel - std::count(row, row + kPanel, 127 * 63.5f * kChunk);
  return wrong != 0;
}
