// The XLA custom calls, which unpack their buffers and call the kernel of the active instruction set. ops.py
// makes these calls from Python.
//
// An absent optional operand arrives as an empty buffer. `live` is the number of rows to compute.
#include "xla/ffi/api/ffi.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "dispatch.h"

namespace specjax {
namespace {

namespace ffi = xla::ffi;
using Any = ffi::AnyBuffer;
using Floats = ffi::Buffer<ffi::F32>;
using Ints = ffi::Buffer<ffi::S32>;
using Words = ffi::Buffer<ffi::U32>;
template <class Buffer>
using Out = ffi::Result<Buffer>;

template <class Buffer>
int size(const Buffer& buffer, int axis) {
  return static_cast<int>(buffer.dimensions()[axis]);
}

const float* optional(const Floats& buffer) { return buffer.element_count() ? buffer.typed_data() : nullptr; }

int live_rows(const Ints& live, int rows) { return std::clamp(*live.typed_data(), 0, rows); }

template <class Buffer>
auto* zeroed(Out<Buffer>& buffer) {
  std::memset(buffer->untyped_data(), 0, buffer->size_bytes());
  return buffer->typed_data();
}

// Returns a result's memory, of which the kernel will write the first `rows` rows.
//
// XLA allocates a call's working memory anew each time, and glibc reuses no block above 32 MB. In huge pages,
// such a block takes a few faults, and not one for every 4 KB. The advice changes no memory's content, so it
// may reach past the result, to the neighbours that share its pages.
float* rows_of(Out<Floats>& buffer, [[maybe_unused]] size_t rows) {
#if defined(MADV_HUGEPAGE)
  constexpr size_t kHugePage = 2 << 20, kLeastBytes = 256 << 10;
  if (const size_t bytes = rows ? buffer->size_bytes() / size(*buffer, 0) * rows : 0; bytes >= kLeastBytes) {
    const size_t before = reinterpret_cast<uintptr_t>(buffer->typed_data()) % kHugePage;
    const size_t length = (before + bytes + kHugePage - 1) / kHugePage * kHugePage;
    madvise(static_cast<char*>(buffer->untyped_data()) - before, length, MADV_HUGEPAGE);
  }
#endif
  return buffer->typed_data();
}

Matrix matrix(int32_t format, const Any& data, const Any& scales, int outputs, int inputs) {
  return {static_cast<Format>(format), static_cast<const uint8_t*>(data.untyped_data()),
          static_cast<const uint8_t*>(scales.untyped_data()), size(data, 0), size(data, 1), outputs, inputs};
}

template <class Buffer>
void* part(const Buffer& buffer, int index, int parts) {
  return static_cast<char*>(buffer.untyped_data()) + buffer.size_bytes() / parts * index;
}

template <class Buffer>
void* layer_of(const Buffer& buffer, const Ints& layer) {
  return part(buffer, *layer.typed_data(), size(buffer, 0));
}

CacheLayer cache_layer(const Any& keys, const Any& values, const Ints& layer) {
  return {layer_of(keys, layer), layer_of(values, layer), keys.element_type() == ffi::F16,
          size(keys, 2),         size(keys, 3),           size(values, 4)};
}

ffi::Error linear(Floats x, Any data, Any scales, Floats norm, Floats bias, Floats residual, Ints live,
                  Out<Floats> out, int32_t format, float eps, bool gated) {
  const int rows = live_rows(live, size(x, 0));
  active_kernels().linear({matrix(format, data, scales, size(*out, 1), size(x, 1) / (gated ? 2 : 1)),
                           x.typed_data(), optional(norm), optional(bias), optional(residual), eps, gated,
                           rows, rows_of(out, rows)});
  return ffi::Error::Success();
}

ffi::Error grouped_linear(Floats x, Any data, Any scales, Ints counts, Out<Floats> out, int32_t format) {
  const int groups = size(counts, 0);
  Matrix weight = matrix(format, data, scales, size(*out, 1), size(x, 1));
  weight.tiles /= groups;
  int64_t row = 0;
  for (int group = 0; group < groups; ++group) {
    const int rows = std::clamp<int64_t>(counts.typed_data()[group], 0, size(x, 0) - row);
    weight.data = static_cast<const uint8_t*>(part(data, group, groups));
    weight.scales = static_cast<const uint8_t*>(part(scales, group, groups));
    active_kernels().linear({weight, x.typed_data() + row * weight.inputs, nullptr, nullptr, nullptr, 0, false, rows,
                             out->typed_data() + row * weight.outputs});
    row += rows;
  }
  return ffi::Error::Success();
}

ffi::Error embed(Ints tokens, Any data, Any scales, Ints live, Out<Floats> out, int32_t format, int32_t vocab) {
  const int rows = live_rows(live, size(tokens, 0));
  active_kernels().embed({matrix(format, data, scales, vocab, size(*out, 1)), tokens.typed_data(), rows, rows_of(out, rows)});
  return ffi::Error::Success();
}

ffi::Error rms_norm(Floats x, Floats weight, Ints live, Out<Floats> out, float eps) {
  const int rows = live_rows(live, size(x, 0));
  active_kernels().rms_norm({x.typed_data(), weight.typed_data(), eps, rows, size(x, 1), rows_of(out, rows)});
  return ffi::Error::Success();
}

ffi::Error split_heads(Floats qkv, Ints positions, Floats frequencies, Floats q_norm, Floats k_norm, Ints live,
                       Out<Floats> q, Out<Floats> k, Out<Floats> v, float eps) {
  const int rows = live_rows(live, size(qkv, 0));
  active_kernels().split_heads({qkv.typed_data(), frequencies.typed_data(), optional(q_norm), optional(k_norm),
                                positions.typed_data(), eps, rows, size(*q, 1), size(*k, 1), size(*q, 2),
                                size(frequencies, 0), rows_of(q, rows), rows_of(k, rows), rows_of(v, rows)});
  return ffi::Error::Success();
}

// Allocates two arrays without touching them, so the system provides a page's memory only once the page is used.
ffi::Error allocate(Out<Any>, Out<Any>) { return ffi::Error::Success(); }

// The results alias the first two operands.
ffi::Error write_cache(Any, Any, Ints layer, Floats k, Floats v, Ints places, Out<Any> keys, Out<Any> values) {
  active_kernels().write_cache(
      {cache_layer(*keys, *values, layer), k.typed_data(), v.typed_data(), places.typed_data(), size(k, 0)});
  return ffi::Error::Success();
}

ffi::Error attention(Floats q, Any keys, Any values, Ints layer, Ints table, Ints starts, Ints counts,
                     Ints lengths, Floats sinks, Out<Floats> out, float scale, bool causal, int32_t window,
                     bool may_round) {
  active_kernels().attention({cache_layer(keys, values, layer), q.typed_data(), table.typed_data(),
                              starts.typed_data(), counts.typed_data(), lengths.typed_data(), scale, causal, window,
                              size(table, 0), size(table, 1), size(q, 1), size(q, 2), out->typed_data(),
                              optional(sinks), may_round});
  return ffi::Error::Success();
}

// The first two results alias the first two operands.
ffi::Error delta_net(Floats, Floats, Ints layer, Floats x, Floats taps, Floats rates, Floats biases, Ints starts,
                     Ints counts, Ints lengths, Ints settled, Ints settles, Out<Floats> matrices, Out<Floats> history,
                     Out<Floats> out) {
  active_kernels().delta_net({static_cast<float*>(layer_of(*matrices, layer)),
                              static_cast<float*>(layer_of(*history, layer)), x.typed_data(), taps.typed_data(),
                              rates.typed_data(), biases.typed_data(), starts.typed_data(), counts.typed_data(),
                              lengths.typed_data(), settled.typed_data(), settles.typed_data(), size(counts, 0),
                              size(*matrices, 2), size(*matrices, 3), size(*matrices, 4), size(*history, 2),
                              size(taps, 0), size(taps, 1), out->typed_data()});
  return ffi::Error::Success();
}

ffi::Error sample(Floats logits, Floats temperature, Ints top_k, Floats top_p, Floats min_p, Words keys,
                  Ints live, Out<Ints> tokens, Out<Floats> cutoffs) {
  active_kernels().sample({logits.typed_data(), temperature.typed_data(), top_p.typed_data(), min_p.typed_data(),
                           top_k.typed_data(), keys.typed_data(), live_rows(live, size(logits, 0)),
                           size(logits, 1), zeroed(tokens), zeroed(cutoffs)});
  return ffi::Error::Success();
}

ffi::Error logprobs(Floats logits, Ints tokens, Out<Ints> ids, Out<Floats> values, Out<Ints> ranks) {
  active_kernels().logprobs({logits.typed_data(), tokens.typed_data(), size(logits, 0), size(logits, 1),
                             size(*ids, 1) - 1, zeroed(ids), zeroed(ranks), zeroed(values)});
  return ffi::Error::Success();
}

}  // namespace

#define HANDLER(name, binding)                                                          \
  SPECJAX_EXPORT XLA_FFI_Error* specjax_##name(XLA_FFI_CallFrame* frame) {              \
    static auto* const handler = ffi::Ffi::Bind() binding.To(name).release();           \
    return handler->Call(frame);                                                        \
  }

// clang-format off
HANDLER(linear, .Arg<Floats>().Arg<Any>().Arg<Any>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Ints>()
                .Ret<Floats>().Attr<int32_t>("format").Attr<float>("eps").Attr<bool>("gated"))
HANDLER(grouped_linear, .Arg<Floats>().Arg<Any>().Arg<Any>().Arg<Ints>().Ret<Floats>().Attr<int32_t>("format"))
HANDLER(embed, .Arg<Ints>().Arg<Any>().Arg<Any>().Arg<Ints>()
               .Ret<Floats>().Attr<int32_t>("format").Attr<int32_t>("vocab"))
HANDLER(rms_norm, .Arg<Floats>().Arg<Floats>().Arg<Ints>().Ret<Floats>().Attr<float>("eps"))
HANDLER(split_heads, .Arg<Floats>().Arg<Ints>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Ints>()
                     .Ret<Floats>().Ret<Floats>().Ret<Floats>().Attr<float>("eps"))
HANDLER(allocate, .Ret<Any>().Ret<Any>())
HANDLER(write_cache, .Arg<Any>().Arg<Any>().Arg<Ints>().Arg<Floats>().Arg<Floats>().Arg<Ints>()
                     .Ret<Any>().Ret<Any>())
HANDLER(attention, .Arg<Floats>().Arg<Any>().Arg<Any>().Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Ints>()
                   .Arg<Floats>().Ret<Floats>().Attr<float>("scale").Attr<bool>("causal").Attr<int32_t>("window")
                   .Attr<bool>("may_round"))
HANDLER(delta_net, .Arg<Floats>().Arg<Floats>().Arg<Ints>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
                   .Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Ints>().Ret<Floats>().Ret<Floats>().Ret<Floats>())
HANDLER(sample, .Arg<Floats>().Arg<Floats>().Arg<Ints>().Arg<Floats>().Arg<Floats>().Arg<Words>().Arg<Ints>()
                .Ret<Ints>().Ret<Floats>())
HANDLER(logprobs, .Arg<Floats>().Arg<Ints>().Ret<Ints>().Ret<Floats>().Ret<Ints>())
// clang-format on

}  // namespace specjax
