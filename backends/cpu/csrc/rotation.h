// The fixed orthogonal transform of a rotated cache, as clause 5.6 of the contract defines it.
// Attention turns each query and each output once, and never a key.
#pragma once

#include "types.h"

namespace hal {

// It turns a row's first `leading` columns, and then its next `trailing` ones apart, as MLA needs. Both counts are
// multiples of 8. There is one build of it for all instruction sets, so they all give the same bits.
class Rotation {
 public:
  Rotation(int leading, int trailing);

  void apply(float* row) const;
  void undo(float* row) const;

 private:
  // Its columns are seen as [odd, power], where `power` is the largest power of two that divides their number.
  struct Part {
    int first, odd, power;
    std::vector<float> signs;    // one for each column
    std::vector<float> hartley;  // [odd][odd]

    Part(int first, int width);
    void flip_signs(float* columns) const;
    void mix(float* columns) const;
  };

  std::vector<Part> parts;
};

}  // namespace hal
