#include "rotation.h"

#include <functional>

namespace hal {
namespace {

typedef float Quad __attribute__((vector_size(16), aligned(4)));  // clang ignores the alignment of a `using`

Quad& quad_at(float* floats) { return *reinterpret_cast<Quad*>(floats); }

// The top bit of MurmurHash3's finaliser.
float sign_of_column(std::uint32_t column) {
  std::uint32_t bits = column + 1;
  bits = (bits ^ bits >> 16) * 0x85EBCA6B;
  bits = (bits ^ bits >> 13) * 0xC2B2AE35;
  return bits >> 31 ? -1 : 1;
}

void butterfly(float* low, float* high) {
  const Quad sum = quad_at(low) + quad_at(high), difference = quad_at(low) - quad_at(high);
  quad_at(low) = sum, quad_at(high) = difference;
}

// The Walsh-Hadamard transform of four numbers.
Quad hadamard(Quad x) {
  x = Quad{x[1], x[0], x[3], x[2]} + x * Quad{1, -1, 1, -1};
  return Quad{x[2], x[3], x[0], x[1]} + x * Quad{1, 1, -1, -1};
}

}  // namespace

Rotation::Part::Part(int first, int width) : first(first), odd(width / (width & -width)), power(width & -width) {
  for (int column = 0; column < width; ++column) signs.push_back(sign_of_column(column));
  for (int i = 0; i < odd * odd; ++i) {
    const double angle = 2 * M_PI * (i / odd * (i % odd) % odd) / odd;
    hartley.push_back(float(std::cos(angle) + std::sin(angle)));
  }
}

void Rotation::Part::flip_signs(float* columns) const {
  std::transform(signs.begin(), signs.end(), columns, columns, std::multiplies<float>());
}

// A Walsh-Hadamard transform along `power` and a Hartley transform along `odd`. Together they are their own inverse.
void Rotation::Part::mix(float* columns) const {
  const int width = odd * power;
  // Shrinking comes first, so that no sum overflows on the way to a result that would not.
  const float shrink = float(1 / std::sqrt(double(width)));
  for (int i = 0; i < width; i += 8) {
    const Quad low = hadamard(quad_at(columns + i) * shrink), high = hadamard(quad_at(columns + i + 4) * shrink);
    quad_at(columns + i) = low + high, quad_at(columns + i + 4) = low - high;
  }
  for (int distance = 8; distance < power; distance *= 2) {
    for (float* start = columns; start != columns + width; start += 2 * distance) {
      for (float* at = start; at != start + distance; at += 8)
        butterfly(at, at + distance), butterfly(at + 4, at + 4 + distance);
    }
  }
  if (odd == 1) return;
  float given[kMaxDim];
  std::copy_n(columns, width, given);
  for (int to = 0; to < odd; ++to) {
    for (int i = 0; i < power; i += 4) {
      Quad sum{};
      for (int from = 0; from < odd; ++from) sum += hartley[to * odd + from] * quad_at(given + from * power + i);
      quad_at(columns + to * power + i) = sum;
    }
  }
}

Rotation::Rotation(int leading, int trailing) {
  parts.emplace_back(0, leading);
  if (trailing) parts.emplace_back(leading, trailing);
}

void Rotation::apply(float* row) const {
  for (const Part& part : parts) part.flip_signs(row + part.first), part.mix(row + part.first);
}

void Rotation::undo(float* row) const {
  for (const Part& part : parts) part.mix(row + part.first), part.flip_signs(row + part.first);
}

}  // namespace hal
