// quantize_weight, pack_weight, pack_scales, unpack_weight and dequantize_weight, for every
// packing.
#include "ops/weights/op.h"

#include "core/cpu/floats.h"

namespace paddle_tune::weights {

void check_output(const char* name, const Tensor& tensor, const Part& part) {
  if (part) check_dtype(name, tensor, {part.dtype});
  check_shape(name, tensor.shape, part.shape, "the shape that the inputs give");
  Placement::on_host(name, tensor);
}

void check_packs_codes_apart(const Packing& packing) {
  if (packing.packs_codes_apart()) return;
  fail(packing.name, " codes cannot be packed apart from their scales; use pack_weight");
}

void Outputs::bind(Packed& packed, const Parts& parts, const Names& names) const {
  const auto data = [](const char* name, const Tensor& tensor, const Part& part) -> void* {
    if (name) check_output(name, tensor, part);
    return part ? tensor.data : nullptr;
  };
  packed.matrix.codes = data(names.codes, codes, parts.codes);
  packed.matrix.scale = data(names.scale, scale, parts.scale);
  packed.matrix.group_scales = data(names.group_scales, group_scales, parts.group_scales);
  packed.matrix.zero_points = data(names.zero_points, zero_points, parts.zero_points);
}

Packed packed_like(const char* name, const Shape& w, bool is_n_by_k, const Packing& packing,
                   int groupsize) {
  const Variant variant = Variant{&packing, groupsize}.checked();
  if (w.rank() < 2)
    fail(name, " has shape ", w, ", but must be ", is_n_by_k ? "[..., N, K]" : "[..., K, N]");
  const Matrix matrix{w[w.rank() - 1 - is_n_by_k], w[w.rank() - 2 + is_n_by_k], variant.groupsize};
  variant.check_sizes(matrix.n, matrix.k, name);
  return {packing, matrix, w.without_last().without_last()};
}

Packed packed_from_floats(const Tensor& w, const std::string& packing, int groupsize) {
  Packed packed = packed_like("w", w.shape, false, packing_named(packing), groupsize);
  // The quantiser's group scales have its precision, and it has float32's range.
  if (packed.packing.any_scale_dtype && packed.matrix.groupsize)
    packed.matrix.scale_dtype = DType::kBFloat16;
  return packed;
}

namespace {

constexpr Names kOutputNames = {"codes", "scale", "group_scales", "packed_zero_points"};

struct Packer : Outputs {
  std::string packing;
  int groupsize = -1;
  Plain plain;  // pack_weight's
  bool round_small_groups = false;
  Tensor w;  // quantize_weight's
  std::string method = "mse";
};

Packed packed_from_plain(const Packer& it) {
  return it.plain.packed_as(packing_named(it.packing), it.groupsize);
}

template <bool kWithCodes>
Parts parts_from_plain(const Packer& it) {
  const Packed packed = packed_from_plain(it);
  Parts parts = packed.parts(is_given(it.plain.zero_points));
  if (!kWithCodes) check_packs_codes_apart(packed.packing), parts.codes = {};
  return parts;
}

template <bool kWithCodes>
void run_pack(const Packer& it, const CallOptions&) {
  Packed packed = packed_from_plain(it);
  it.plain.check(packed);
  it.bind(packed, parts_from_plain<kWithCodes>(it), kOutputNames);
  it.plain.pack(packed, it.round_small_groups);
}

Parts parts_from_floats(const Packer& it) {
  return packed_from_floats(it.w, it.packing, it.groupsize).parts(false);
}

void run_quantize(const Packer& it, const CallOptions&) {
  const Method method = method_named(it.method);
  Packed packed = packed_from_floats(it.w, it.packing, it.groupsize);
  it.bind(packed, packed.parts(false), kOutputNames);
  Quantizer{method, {}}.run(it.w, packed);
}

Describe<Packer> with_outputs(Describe<Packer> op, Parts (*parts)(const Packer&)) {
  describe_part(op, kOutputNames.codes, &Packer::codes, parts, &Parts::codes);
  describe_part(op, kOutputNames.scale, &Packer::scale, parts, &Parts::scale);
  describe_part(op, kOutputNames.group_scales, &Packer::group_scales, parts, &Parts::group_scales);
  describe_part(op, kOutputNames.zero_points, &Packer::zero_points, parts, &Parts::zero_points);
  return op.attribute("packing", &Packer::packing)
      .attribute("groupsize", &Packer::groupsize)
      .on_host()
      .not_in_paddle();
}

template <bool kWithCodes>
Describe<Packer> describe_packer(const char* name) {
  const auto plain = [](auto member) { return within(&Packer::plain, member); };
  return with_outputs(Describe<Packer>(name, run_pack<kWithCodes>)
                          .strided_input("elements", plain(&Plain::elements))
                          .strided_input("scales", plain(&Plain::scales))
                          .strided_input("zero_points", plain(&Plain::zero_points))
                          .strided_input("channel_scale", plain(&Plain::channel_scale)),
                      parts_from_plain<kWithCodes>)
      .attribute("round_small_groups", &Packer::round_small_groups);
}

struct Unpacker {
  Weight weight;
  Plain plain;  // unpack_weight's
  Tensor w;     // dequantize_weight's

  Weight given() const {
    Weight it = weight;
    if (!is_given(it.group_scales)) it.group_scales.reset();
    if (!is_given(it.zero_points)) it.zero_points.reset();
    return it;
  }
};

struct PlainParts {
  Part elements, scales, zero_points, channel_scale, w;
};

PlainParts plain_parts(const Unpacker& it) {
  const Weight given = it.given();
  const CheckedWeight weight(given, {}, std::nullopt);
  const Packing& packing = *weight.variant.packing;
  const Shape channels = weight.experts.with_last(weight.n);
  const Matrix matrix = weight.matrix();
  PlainParts parts;
  parts.elements = {channels.with_last(weight.k * packing.bits() / 8), DType::kUInt8};
  parts.scales = {channels.with_last(matrix.groups()), matrix.scale_dtype};
  if (given.zero_points) parts.zero_points = {parts.scales.shape, given.zero_points->dtype};
  if (given.group_scales) parts.channel_scale = {channels, DType::kFloat32};
  parts.w = {joined(weight.experts, {weight.k, weight.n}), DType::kFloat32};
  return parts;
}

Packed checked_input(const Unpacker& it) {
  const Weight given = it.given();
  const CheckedWeight weight(given, {}, std::nullopt);
  weight.check_dtypes();
  weight.check_placement(Placement::on_host("codes", given.codes));
  return {*weight.variant.packing, weight.matrix(), weight.experts};
}

void run_unpack(const Unpacker& it, const CallOptions&) {
  const Packed packed = checked_input(it);
  if (packed.packing.is_lossy) {
    fail(packed.packing.name, " weights cannot be unpacked; cut or convert them before rounding");
  }
  const PlainParts parts = plain_parts(it);
  check_output("elements", it.plain.elements, parts.elements);
  check_output("scales", it.plain.scales, parts.scales);
  check_output("plain_zero_points", *it.plain.zero_points, parts.zero_points);
  check_output("channel_scale", *it.plain.channel_scale, parts.channel_scale);
  packed.for_each_strip(4, [&](Strip& strip, const Matrix&) {
    packed.unpack(strip);
    it.plain.store(packed, strip);
  });
}

void run_dequantize(const Unpacker& it, const CallOptions&) {
  const Packed packed = checked_input(it);
  check_output("w", it.w, plain_parts(it).w);
  const bool has_channel_scale = packed.packing.has_channel_scale(packed.matrix.groupsize);
  packed.for_each_strip(4, [&](Strip& strip, const Matrix& matrix) {
    constexpr int kDepth = 128;
    const int64_t first = strip.channels[0].index, channels = strip.channels.size();
    std::vector<float> scales(channels, 1), values(channels * kDepth);
    if (has_channel_scale)
      cpu::load_floats(matrix.scale, matrix.scale_dtype, first, channels, scales.data());
    for (int64_t k = 0; k < matrix.k; k += kDepth) {
      const int count = std::min<int64_t>(kDepth, matrix.k - k);
      for (int c = 0; c < channels; c += 2) {
        decode_pair(packed.packing, matrix, first + c, k, count, &values[c * count]);
      }
      float* row =
          static_cast<float*>(it.w.data) + (strip.expert * matrix.k + k) * matrix.n + first;
      for (int i = 0; i < count; ++i, row += matrix.n) {
        for (int c = 0; c < channels; ++c) row[c] = values[c * count + i] * scales[c];
      }
    }
  });
}

Describe<Unpacker> describe_reader(const char* name,
                                   void (*run)(const Unpacker&, const CallOptions&)) {
  Describe<Unpacker> op(name, run);
  describe_tensors(op, {}, &Unpacker::weight);
  const auto plain = [](auto member) { return within(&Unpacker::plain, member); };
  if (run == run_dequantize) {
    describe_part(op, "w", &Unpacker::w, plain_parts, &PlainParts::w);
  } else {
    describe_part(op, "elements", plain(&Plain::elements), plain_parts, &PlainParts::elements);
    describe_part(op, "scales", plain(&Plain::scales), plain_parts, &PlainParts::scales);
    describe_part(op, "plain_zero_points", required(plain(&Plain::zero_points)), plain_parts,
                  &PlainParts::zero_points);
    describe_part(op, "channel_scale", required(plain(&Plain::channel_scale)), plain_parts,
                  &PlainParts::channel_scale);
  }
  describe_attributes(op, {}, &Unpacker::weight);
  return op.on_host().not_in_paddle();
}

const Schema::Registration schemas[] = {
    with_outputs(Describe<Packer>("quantize_weight", run_quantize).strided_input("w", &Packer::w),
                 parts_from_floats)
        .attribute("method", &Packer::method),
    describe_packer<true>("pack_weight"),
    describe_packer<false>("pack_scales"),
    describe_reader("unpack_weight", run_unpack),
    describe_reader("dequantize_weight", run_dequantize),
};

}  // namespace
}  // namespace paddle_tune::weights
