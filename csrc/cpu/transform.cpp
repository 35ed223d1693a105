// Orthonormal real 2D transforms of channels-last maps, a vector of channels at a time. Two real
// rows go through one complex FFT. Threads take pairs of rows, and then columns.
#include <cmath>

#include "fft.h"
#include "kernels.h"

namespace scanfuse {
namespace {

// Beyond this the library's Bluestein transform is faster, and its time grows more slowly.
constexpr i64 kLargestFactor = 1500;

struct Workspace {
  Scratch line, spare, halves;

  explicit Workspace(const Fft& fft) : line(fft.length, Fft::kPitch), spare(fft.spare_rows(), Fft::kPitch), halves(fft.length / 2 + 1, 4 * kLanes) {}
};

// Calls body(workspace, item, line, channels) for each of `lines` lines of each item.
template <class Body>
void for_lines(const Fft& fft, i64 batch, i64 lines, i64 channels, Body body) {
  parallel_for(batch * lines, grain_for(60 * fft.length * padded(channels)), [&](i64 begin, i64 end) {
    const Workspace work(fft);
    for (i64 i = begin; i < end; ++i)
      for (i64 c = 0; c < channels; c += kLanes) body(work, i / lines, i % lines, block(c, kLanes, channels));
  });
}

void transform_columns(const View& spectrum, bool inverse) {
  const Fft fft(spectrum.shape[1]);
  for_lines(fft, spectrum.shape[0], spectrum.shape[2], spectrum.shape[3], [&](const Workspace& work, i64 b, i64 x, Range channels) {
    const View column = select(spectrum[b], 1, x), parts[] = {select(column, 2, inverse), select(column, 2, !inverse)};
    for (int i = 0; i < 2; ++i) read(parts[i], {0, fft.length}, channels, work.line.from(0, i * kLanes));
    fft.run(work.line.data, work.spare.data);
    for (int i = 0; i < 2; ++i) write(parts[i], Rows::listed(fft.frequencies.data(), fft.length), channels, work.line.from(0, i * kLanes));
  });
}

}  // namespace

bool has_fft(i64 height, i64 width) { return std::max(Fft::largest_factor(height), Fft::largest_factor(width)) <= kLargestFactor; }

void rfft2(const View& spectrum, const View& x) {
  advise_huge_pages(spectrum);
  const i64 height = x.shape[1], width = x.shape[2], kept = width / 2 + 1;
  const float scale = float(0.5 / std::sqrt(double(height) * width));
  const Fft fft(width);
  for_lines(fft, x.shape[0], ceil_div(height, 2), x.shape[3], [&](const Workspace& work, i64 b, i64 pair, Range channels) {
    const Range rows = block(2 * pair, 2, height);
    const Tile line = work.line, halves = work.halves;
    for (int i = 0; i < 2; ++i) read(x[b][rows.first + i % rows.count], {0, width}, channels, line.from(0, i * kLanes));
    fft.run(line.data, work.spare.data);
    for (i64 f = 0; f < kept; ++f) {
      const float *z = line[fft.rows[f]], *mirror = line[fft.rows[f ? width - f : 0]];
      const Vec re = load(z) * scale, im = load(z + kLanes) * scale, mirror_re = load(mirror) * scale, mirror_im = load(mirror + kLanes) * scale;
      const Vec parts[] = {re + mirror_re, im - mirror_im, im + mirror_im, mirror_re - re};
      SF_UNROLL for (int i = 0; i < 4; ++i) store(halves[f] + i * kLanes, parts[i]);
    }
    for (int i = 0; i < 2 * rows.count; ++i) write(select(spectrum[b][rows.first + i / 2], 2, i % 2), {0, kept}, channels, halves.from(0, i * kLanes));
  });
  transform_columns(spectrum, false);
}

void irfft2(const View& out, const View& spectrum) {
  advise_huge_pages(out);
  transform_columns(spectrum, true);
  const i64 height = out.shape[1], width = out.shape[2], kept = width / 2 + 1;
  const float scale = float(1 / std::sqrt(double(height) * width));
  const Fft fft(width);
  for_lines(fft, out.shape[0], ceil_div(height, 2), out.shape[3], [&](const Workspace& work, i64 b, i64 pair, Range channels) {
    const Range rows = block(2 * pair, 2, height);
    const Tile line = work.line, halves = work.halves;
    for (int i = 0; i < 4; ++i) read(select(spectrum[b][rows.first + i / 2 % rows.count], 2, i % 2), {0, kept}, channels, halves.from(0, i * kLanes));
    for (i64 f = 0; f < kept; ++f) {  // first + i·second, with its parts swapped
      const float real_only = f == 0 || 2 * f == width ? 0.f : scale;
      const Vec re = load(halves[f]) * scale, im = load(halves[f] + kLanes) * real_only;
      const Vec second_re = load(halves[f] + 2 * kLanes) * scale, second_im = load(halves[f] + 3 * kLanes) * real_only;
      store(line[f], im + second_re), store(line[f] + kLanes, re - second_im);
      if (f > 0) store(line[width - f], second_re - im), store(line[width - f] + kLanes, re + second_im);
    }
    fft.run(line.data, work.spare.data);
    for (int i = 0; i < rows.count; ++i)
      write(out[b][rows.first + i], Rows::listed(fft.frequencies.data(), width), channels, line.from(0, (1 - i) * kLanes));
  });
}

}  // namespace scanfuse
