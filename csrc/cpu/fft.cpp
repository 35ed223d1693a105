#include "fft.h"

#include <cmath>

namespace scanfuse {
namespace {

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
  SF_INLINE Complex minus_i_times(Complex o) const { return {re + o.im, im - o.re}; }
  SF_INLINE Complex plus_i_times(Complex o) const { return {re - o.im, im + o.re}; }
};

SF_INLINE void butterfly(Complex (&x)[2]) {
  const Complex sum = x[0] + x[1];
  x[1] = x[0] - x[1], x[0] = sum;
}

SF_INLINE void butterfly(Complex (&x)[3]) {
  const Complex sum = x[1] + x[2], even = x[0] - sum * 0.5f, odd = (x[1] - x[2]) * 0.866025404f;
  x[0] = x[0] + sum, x[1] = even.minus_i_times(odd), x[2] = even.plus_i_times(odd);
}

SF_INLINE void butterfly(Complex (&x)[4]) {
  const Complex a = x[0] + x[2], b = x[0] - x[2], c = x[1] + x[3], d = x[1] - x[3];
  x[0] = a + c, x[1] = b.minus_i_times(d), x[2] = a - c, x[3] = b.plus_i_times(d);
}

SF_INLINE void butterfly(Complex (&x)[5]) {
  constexpr float c1 = 0.309016994f, c2 = -0.809016994f, s1 = 0.951056516f, s2 = 0.587785252f;
  const Complex a1 = x[1] + x[4], a2 = x[2] + x[3], b1 = x[1] - x[4], b2 = x[2] - x[3];
  const Complex even1 = x[0] + a1 * c1 + a2 * c2, odd1 = b1 * s1 + b2 * s2;
  const Complex even2 = x[0] + a1 * c2 + a2 * c1, odd2 = b1 * s2 - b2 * s1;
  x[0] = x[0] + a1 + a2;
  x[1] = even1.minus_i_times(odd1), x[4] = even1.plus_i_times(odd1);
  x[2] = even2.minus_i_times(odd2), x[3] = even2.plus_i_times(odd2);
}

// One stage over `blocks` blocks of Radix·gap points.
template <int Radix>
void small_radix(float* data, i64 blocks, i64 gap, const float* twiddles) {
  const i64 step = gap * Fft::kPitch;
  for (i64 block = 0; block < blocks; ++block, data += Radix * step)
    for (i64 j = 0; j < gap; ++j) {
      float* const first = data + j * Fft::kPitch;
      Complex x[Radix];
      SF_UNROLL
      for (int q = 0; q < Radix; ++q) x[q] = Complex::at(first + q * step);
      butterfly(x);
      if (j > 0) SF_UNROLL
      for (int k = 1; k < Radix; ++k) x[k] = x[k].times(twiddles + 2 * (j * Radix + k));
      SF_UNROLL
      for (int k = 0; k < Radix; ++k) x[k].put(first + k * step);
    }
}

// Points q and −q enter as their sum, times cosines, and their difference, times sines.
void odd_radix(float* data, i64 blocks, i64 gap, const float* twiddles, i64 radix, Tile cosines,
               Tile sines, float* spare) {
  const i64 step = gap * Fft::kPitch, half = radix / 2;
  const Tile sums{spare, Fft::kPitch}, differences = sums.from(half + 1),
                                       even = differences.from(half), odd = even.from(half + 1);
  for (i64 block = 0; block < blocks; ++block, data += radix * step)
    for (i64 j = 0; j < gap; ++j) {
      const Tile x{data + j * Fft::kPitch, step};
      Complex::at(x[0]).put(sums[0]);
      for (i64 q = 1; q <= half; ++q) {
        const Complex low = Complex::at(x[q]), high = Complex::at(x[radix - q]);
        (low + high).put(sums[q]), (low - high).put(differences[q - 1]);
      }
      gemm(even, cosines, sums, half + 1, half + 1, Fft::kPitch);
      gemm(odd, sines.from(1, 1), differences, half, half, Fft::kPitch);
      Complex::at(even[0]).put(x[0]);
      for (i64 k = 1; k <= half; ++k) {
        const Complex e = Complex::at(even[k]), o = Complex::at(odd[k - 1]);
        e.minus_i_times(o).times(twiddles + 2 * (j * radix + k)).put(x[k]);
        e.plus_i_times(o).times(twiddles + 2 * (j * radix + radix - k)).put(x[radix - k]);
      }
    }
}

std::vector<i64> radices(i64 length) {
  std::vector<i64> found;
  for (; length % 4 == 0; length /= 4) found.push_back(4);
  for (i64 p = 2; p * p <= length; ++p)
    for (; length % p == 0; length /= p) found.push_back(p);
  if (length > 1) found.push_back(length);
  return found;
}

}  // namespace

i64 Fft::largest_factor(i64 length) { return length > 1 ? radices(length).back() : 1; }

std::shared_ptr<const Fft> Fft::of_length(i64 length) {
  thread_local std::shared_ptr<const Fft> recent[4];
  auto* found = std::find_if(recent, recent + 3,
                             [&](const auto& fft) { return fft && fft->length == length; });
  if (!*found || (*found)->length != length) *found = std::make_shared<Fft>(length);
  std::rotate(recent, found, found + 1);
  return recent[0];
}

Fft::Fft(i64 length) : length(length), frequencies(length), rows(length) {
  std::vector<float> cosine(length), sine(length);
  for (i64 i = 0; i < length; ++i)
    cosine[i] = float(std::cos(2 * M_PI * i / length)),
    sine[i] = float(std::sin(2 * M_PI * i / length));
  i64 size = length;
  for (const i64 radix : radices(length)) {
    const i64 gap = size / radix, blocks = length / size, order = radix > 5 ? radix / 2 + 1 : 0;
    Stage stage{radix, {}, Scratch(order, order), Scratch(order, order)};
    for (i64 j = 0; j < gap; ++j)
      for (i64 k = 0; k < radix; ++k)
        stage.twiddles.insert(stage.twiddles.end(),
                              {cosine[j * k * blocks], -sine[j * k * blocks]});
    for (i64 k = 0; k < order; ++k)
      for (i64 q = 0, turn = 0; q < order; ++q, turn += k - (turn + k >= radix ? radix : 0))
        stage.cosines[k][q] = cosine[turn * gap * blocks],
        stage.sines[k][q] = sine[turn * gap * blocks];
    for (i64 row = 0; row < length; ++row) frequencies[row] += row % size / gap * blocks;
    stages_.push_back(std::move(stage));
    size = gap;
  }
  for (i64 row = 0; row < length; ++row) rows[frequencies[row]] = row;
}

// Depth first, until a block fits in the first-level cache.
void Fft::run_stage(std::size_t index, float* data, i64 size, float* spare) const {
  for (i64 blocks = 1; index < stages_.size(); ++index) {
    const Stage& stage = stages_[index];
    const i64 gap = size / stage.radix;
    const float* twiddles = stage.twiddles.data();
    switch (stage.radix) {
      case 2: small_radix<2>(data, blocks, gap, twiddles); break;
      case 3: small_radix<3>(data, blocks, gap, twiddles); break;
      case 4: small_radix<4>(data, blocks, gap, twiddles); break;
      case 5: small_radix<5>(data, blocks, gap, twiddles); break;
      default:
        odd_radix(data, blocks, gap, twiddles, stage.radix, stage.cosines, stage.sines, spare);
    }
    if (size * kPitch * sizeof(float) > 24 << 10) {
      for (i64 k = 0; k < stage.radix; ++k)
        run_stage(index + 1, data + k * gap * kPitch, gap, spare);
      return;
    }
    blocks *= stage.radix, size = gap;
  }
}

}  // namespace scanfuse
