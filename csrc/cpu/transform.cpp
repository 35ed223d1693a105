// Real transforms along the rows of channels-last maps, a vector of channels at a time, scaled for
// an orthonormal 2D transform. Two real rows go through one complex FFT, and threads take such
// pairs. spectral.cpp transforms the columns.
#include <cmath>

#include "fft.h"
#include "kernels.h"

namespace scanfuse {
namespace {

// Beyond this the library's Bluestein transform is faster, and its time grows more slowly.
constexpr i64 kLargestFactor = 1500;

struct Workspace {
  Scratch line, spare, halves;
  Lookahead ahead;

  explicit Workspace(const Fft& fft)
      : line(fft.length, Fft::kPitch),
        spare(fft.spare_rows(), Fft::kPitch),
        halves(fft.length / 2 + 1, 4 * kLanes) {}
};

// Calls body(workspace, item, one or two rows, channels), which makes a request per frequency.
template <class Body>
void for_pairs(const Fft& fft, const View& map, const View& spectrum, Body body) {
  const i64 height = map.shape[1], pairs = ceil_div(height, 2), channels = map.shape[3],
            kept = spectrum.shape[2];
  parallel_for(map.shape[0] * pairs, grain_for(60 * fft.length * padded(channels)),
               [&](i64 begin, i64 end) {
                 Workspace work(fft);
                 for (i64 i = begin; i < end; ++i) {
                   const Range rows = block(i % pairs * 2, 2, height);
                   work.ahead.clear();
                   for (i64 y = rows.end(); y < std::min(rows.end() + 2, height); ++y) {
                     work.ahead.add(map[i / pairs][y], {0, fft.length});
                     for (int part = 0; part < 2; ++part)
                       work.ahead.add(select(spectrum[i / pairs][y], 2, part), {0, kept});
                   }
                   work.ahead.spread_over(kept * ceil_div(channels, kLanes));
                   for (i64 c = 0; c < channels; c += kLanes)
                     body(work, i / pairs, rows, block(c, kLanes, channels));
                 }
               });
}

}  // namespace

bool has_fft(i64 height, i64 width) {
  return std::max(Fft::largest_factor(height), Fft::largest_factor(width)) <= kLargestFactor;
}

void rfft_rows(const View& spectrum, const View& x) {
  advise_huge_pages(spectrum);
  const i64 height = x.shape[1], width = x.shape[2], kept = width / 2 + 1;
  const float scale = float(0.5 / std::sqrt(double(height) * width));
  const auto plan = Fft::of_length(width);
  const Fft& fft = *plan;
  for_pairs(fft, x, spectrum, [&](Workspace& work, i64 b, Range rows, Range channels) {
    const Tile line = work.line, halves = work.halves;
    for (int i = 0; i < 2; ++i)
      read(x[b][rows.first + i % rows.count], {0, width}, channels, line.from(0, i * kLanes));
    fft.run(line.data, work.spare.data);
    for (i64 f = 0; f < kept; ++f) {
      work.ahead.request();
      const float *z = line[fft.rows[f]], *mirror = line[fft.rows[f ? width - f : 0]];
      const Vec re = load(z) * scale, im = load(z + kLanes) * scale,
                mirror_re = load(mirror) * scale, mirror_im = load(mirror + kLanes) * scale;
      const Vec parts[] = {re + mirror_re, im - mirror_im, im + mirror_im, mirror_re - re};
      SF_UNROLL
      for (int i = 0; i < 4; ++i) store(halves[f] + i * kLanes, parts[i]);
    }
    for (int i = 0; i < 2 * rows.count; ++i)
      write(select(spectrum[b][rows.first + i / 2], 2, i % 2), {0, kept}, channels,
            halves.from(0, i * kLanes));
  });
}

void irfft_rows(const View& out, const View& spectrum) {
  advise_huge_pages(out);
  const i64 height = out.shape[1], width = out.shape[2], kept = width / 2 + 1;
  const float scale = float(1 / std::sqrt(double(height) * width));
  const auto plan = Fft::of_length(width);
  const Fft& fft = *plan;
  for_pairs(fft, out, spectrum, [&](Workspace& work, i64 b, Range rows, Range channels) {
    const Tile line = work.line, halves = work.halves;
    for (int i = 0; i < 4; ++i)
      read(select(spectrum[b][rows.first + i / 2 % rows.count], 2, i % 2), {0, kept}, channels,
           halves.from(0, i * kLanes));
    for (i64 f = 0; f < kept; ++f) {  // first + i·second, with its parts swapped
      work.ahead.request();
      const float real_only = f == 0 || 2 * f == width ? 0.f : scale;
      const Vec re = load(halves[f]) * scale, im = load(halves[f] + kLanes) * real_only;
      const Vec second_re = load(halves[f] + 2 * kLanes) * scale,
                second_im = load(halves[f] + 3 * kLanes) * real_only;
      store(line[f], im + second_re), store(line[f] + kLanes, re - second_im);
      if (f > 0)
        store(line[width - f], second_re - im), store(line[width - f] + kLanes, re + second_im);
    }
    fft.run(line.data, work.spare.data);
    for (int i = 0; i < rows.count; ++i)
      write(out[b][rows.first + i], Rows::listed(fft.frequencies.data(), width), channels,
            line.from(0, (1 - i) * kLanes));
  });
}

}  // namespace scanfuse
