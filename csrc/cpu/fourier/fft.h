// A complex FFT of any length, with a channel on each lane.
#pragma once

#include <vector>

#include "cpu/core/gemm.h"

namespace scanfuse {

struct Complex {
  Vec re, im;

  static SF_INLINE Complex at(const float* p) { return {load(p), load(p + kLanes)}; }
  SF_INLINE void put(float* p) const { store(p, re), store(p + kLanes, im); }
  SF_INLINE Complex operator+(Complex o) const { return {re + o.re, im + o.im}; }
  SF_INLINE Complex operator-(Complex o) const { return {re - o.re, im - o.im}; }
  SF_INLINE Complex operator*(float s) const { return {re * s, im * s}; }
  SF_INLINE Complex times(const float* w) const {
    return {re * w[0] - im * w[1], re * w[1] + im * w[0]};
  }
  SF_INLINE Complex swapped() const { return {im, re}; }
  SF_INLINE Complex minus_i_times(Complex o) const { return {re + o.im, im - o.re}; }
  SF_INLINE Complex plus_i_times(Complex o) const { return {re - o.im, im + o.re}; }
};

// Mixed radix, in place, by decimation in frequency. A row of the tile is a vector of real parts
// and then one of imaginary parts. A prime factor p above 5 is two matrix products or, if it is
// large, Bluestein's convolution. Swapping the two parts before and after gives the inverse.
class Fft {
 public:
  static constexpr i64 kPitch = 2 * kLanes;

  explicit Fft(i64 length);

  // Each thread keeps its last few, as making one takes as long as running it many times.
  static std::shared_ptr<const Fft> of_length(i64 length);

  // The rows of kPitch that `run` needs as `spare`.
  i64 spare_rows() const { return spare_rows_; }

  // Unnormalised. It leaves frequency frequencies[i] in row i, and frequency f in row rows[f].
  void run(float* data, float* spare) const { run_stage(0, data, length, spare); }

  const i64 length;
  std::vector<i64> frequencies, rows;

 private:
  class Bluestein;

  struct Stage {
    i64 radix;
    std::vector<float> twiddles;  // (cos, −sin) for each point of a block
    Scratch cosines, sines;       // of an odd radix
    std::shared_ptr<const Bluestein> bluestein;
  };

  void run_stage(std::size_t index, float* data, i64 size, float* spare) const;

  std::vector<Stage> stages_;
  i64 spare_rows_ = 0;
};

}  // namespace scanfuse
