#include "cpu/fourier/fft.h"

#include <cmath>

namespace scanfuse {
namespace {

// Up to this prime, p multiply-adds per point take less time than two FFTs of twice the length.
constexpr i64 kLargestDirect = 160;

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
      if (j > 0) {
        SF_UNROLL
        for (int k = 1; k < Radix; ++k) x[k] = x[k].times(twiddles + 2 * (j * Radix + k));
      }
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

i64 smooth_length(i64 least) {
  while (radices(least).back() > 5) ++least;
  return least;
}

}  // namespace

// A transform of prime length as a cyclic convolution with a chirp, which two FFTs make.
class Fft::Bluestein {
 public:
  explicit Bluestein(i64 radix) : radix_(radix), fft_(smooth_length(2 * radix - 1)) {
    const i64 length = fft_.length;
    const Scratch line = Scratch::zeros(length, kPitch);
    for (i64 n = 0; n < radix; ++n) {
      const double angle = M_PI * (n * n % (2 * radix)) / radix;
      chirp_.insert(chirp_.end(), {float(std::cos(angle)), float(-std::sin(angle))});
      const Complex conjugate{splat(std::cos(angle) / length), splat(std::sin(angle) / length)};
      conjugate.put(line[n]), conjugate.put(line[(length - n) % length]);
    }
    fft_.run(line.data, nullptr);
    for (const i64 row : fft_.rows)
      response_.insert(response_.end(), {line[row][0], line[row][kLanes]});
  }

  i64 spare_rows() const { return 2 * fft_.length; }

  void run(float* data, i64 blocks, i64 gap, const float* twiddles, float* spare) const {
    const i64 length = fft_.length, radix = radix_,
              step = gap * kPitch, *const rows = fft_.rows.data();
    const float *const chirp = chirp_.data(), *const response = response_.data();
    const Tile first{spare, kPitch}, second = first.from(length);
    for (i64 block = 0; block < blocks; ++block, data += radix * step)
      for (i64 j = 0; j < gap; ++j) {
        const Tile x{data + j * kPitch, step};
        for (i64 n = 0; n < radix; ++n) Complex::at(x[n]).times(chirp + 2 * n).put(first[n]);
        std::fill(first[radix], first[length], 0.f);
        fft_.run(first.data, nullptr);
        for (i64 f = 0; f < length; ++f)
          Complex::at(first[rows[f]]).times(response + 2 * f).swapped().put(second[f]);
        fft_.run(second.data, nullptr);
        for (i64 k = 0; k < radix; ++k)
          Complex::at(second[rows[k]])
              .swapped()
              .times(chirp + 2 * k)
              .times(twiddles + 2 * (j * radix + k))
              .put(x[k]);
      }
  }

 private:
  const i64 radix_;
  const Fft fft_;
  std::vector<float> chirp_, response_;
};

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
    const i64 gap = size / radix, blocks = length / size;
    const i64 order = radix > 5 && radix <= kLargestDirect ? radix / 2 + 1 : 0;
    Stage stage{radix, {}, Scratch(order, order), Scratch(order, order), {}};
    if (radix > kLargestDirect) stage.bluestein = std::make_shared<Bluestein>(radix);
    spare_rows_ =
        std::max(spare_rows_, stage.bluestein ? stage.bluestein->spare_rows() : 4 * order);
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
        if (stage.bluestein) stage.bluestein->run(data, blocks, gap, twiddles, spare);
        else odd_radix(data, blocks, gap, twiddles, stage.radix, stage.cosines, stage.sines, spare);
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
