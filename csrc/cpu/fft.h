// A complex FFT of any length, with a channel on each lane.
#pragma once

#include <vector>

#include "gemm.h"

namespace scanfuse {

// Mixed radix, in place, by decimation in frequency. A row of the tile is a vector of real parts
// and then one of imaginary parts. A prime factor p above 5 costs p multiply-adds per point, as
// two matrix products. Swapping the two parts before and after gives the inverse.
class Fft {
 public:
  static constexpr i64 kPitch = 2 * kLanes;

  explicit Fft(i64 length);

  // Each thread keeps its last few, as making one takes as long as running it many times.
  static std::shared_ptr<const Fft> of_length(i64 length);

  static i64 largest_factor(i64 length);

  // The rows of kPitch that `run` needs as `spare`.
  i64 spare_rows() const { return 2 * largest_factor(length) + 2; }

  // Unnormalised. It leaves frequency frequencies[i] in row i, and frequency f in row rows[f].
  void run(float* data, float* spare) const { run_stage(0, data, length, spare); }

  const i64 length;
  std::vector<i64> frequencies, rows;

 private:
  struct Stage {
    i64 radix;
    std::vector<float> twiddles;  // (cos, −sin) for each point of a block
    Scratch cosines, sines;       // of an odd radix
  };

  void run_stage(std::size_t index, float* data, i64 size, float* spare) const;

  std::vector<Stage> stages_;
};

}  // namespace scanfuse
