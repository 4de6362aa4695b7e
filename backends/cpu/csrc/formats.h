// The number formats, and how each lays out a row: section 5 of the contract.
#pragma once

namespace hal {

enum class Format {
  float32,
  float16,
  bfloat16,
  float8_e4m3fn,
  float8_e5m2,
  float8_e4m3fnuz,
  int8,
  int4,
  nvfp4,
  mxfp4,
  fp8_ds_mla,
};

constexpr bool is_quantised(Format f) { return f > Format::bfloat16; }
constexpr bool is_integer(Format f) { return f == Format::int8 || f == Format::int4; }
// Whether it has scales outside its rows.
constexpr bool takes_scales(Format f) { return is_quantised(f) && f <= Format::nvfp4; }
// A row is its e2m1 numbers, and then a byte of scale for each group of them.
constexpr bool is_fp4(Format f) { return f == Format::nvfp4 || f == Format::mxfp4; }
constexpr int group_of(Format fp4) { return fp4 == Format::nvfp4 ? 16 : 32; }

constexpr int bits_of(Format f) {
  return f == Format::float32 ? 32 : f <= Format::bfloat16 ? 16 : f == Format::int4 || is_fp4(f) ? 4 : 8;
}
constexpr int mantissa_bits_of(Format float8) { return float8 == Format::float8_e5m2 ? 2 : 3; }
constexpr int exponent_bias_of(Format float8) {
  return float8 == Format::float8_e5m2 ? 15 : float8 == Format::float8_e4m3fn ? 7 : 8;
}

// Columns of a row that have a format of their own, and perhaps a float32 scale. The kernels read them as they read
// whole rows of that format.
struct Segment {
  Format format;
  int column, dim;
  int byte, scale_byte;  // where its numbers and its scale lie in the row; the second is 0 if it has none
};

// A row of fp8_ds_mla. Its values are the latent's segments.
constexpr bool has_segments(Format f) { return f == Format::fp8_ds_mla; }
constexpr Format kLatentFormat = Format::float8_e4m3fn;
constexpr int kSegmentDim = 128;
constexpr Segment kLatentSegments[] = {{kLatentFormat, 0, kSegmentDim, 0, 512},
                                       {kLatentFormat, 128, kSegmentDim, 128, 516},
                                       {kLatentFormat, 256, kSegmentDim, 256, 520},
                                       {kLatentFormat, 384, kSegmentDim, 384, 524}};
constexpr Segment kRotarySegment = {Format::bfloat16, 512, 64, 528, 0};

constexpr Format format_at(Format f, int column) {
  return !has_segments(f) ? f : column < kRotarySegment.column ? kLatentFormat : kRotarySegment.format;
}

constexpr int row_bytes_of(Format f, int width) {
  return has_segments(f) ? 656 : width * bits_of(f) / 8 + (is_fp4(f) ? width / group_of(f) : 0);
}

}  // namespace hal
