// Norms over channels. Threads take blocks of pixels.
#include "cpu/norm/norm.h"

namespace scanfuse {

RowNorm::RowNorm(const Norm& norm)
    : channels(norm.weight.shape[0]),
      centred_(norm.centred),
      eps_(norm.eps),
      weight_(read_all(norm.weight)),
      bias_(read_all(norm.bias)),
      real_(Scratch::zeros(1, channels)) {
  std::fill_n(real_.data, channels, 1.f);
}

// Returns the rows to scale: x itself, or x less its means in `out`.
Tile RowNorm::find_factors(Tile out, Tile x, i64 rows, float* factors) const {
  const float share = 1.f / channels;
  if (centred_) {
    const float* real = real_.data;
    for_row_sums(
        rows, channels, [=](i64 p, i64 c) { return load(x[p] + c); },
        [=](i64 p, Vec sums) { store(factors + p, sums * share); });
    for_vectors(rows, channels, [=](i64 p, i64 c) {
      store(out[p] + c, load(x[p] + c) - load(real + c) * factors[p]);
    });
    x = out;
  }
  for_row_sums(
      rows, channels, [=](i64 p, i64 c) { return load(x[p] + c) * load(x[p] + c); },
      [&](i64 p, Vec sums) { store(factors + p, 1.f / sqrt(sums * share + eps_)); });
  return x;
}

void RowNorm::apply(Tile out, Tile x, i64 rows) const {
  float factors[kPixels];
  x = find_factors(out, x, rows, factors);
  const float *scale = weight_.data, *shift = bias_.data;
  for_vectors(rows, channels, [&](i64 p, i64 c) {
    store(out[p] + c, load(x[p] + c) * factors[p] * load(scale + c) + load(shift + c));
  });
}

void RowNorm::standardise(Tile out, Tile x, i64 rows, float* factors) const {
  x = find_factors(out, x, rows, factors);
  for_vectors(rows, channels,
              [=](i64 p, i64 c) { store(out[p] + c, load(x[p] + c) * factors[p]); });
}

void RowNorm::scale_and_shift(Tile out, Tile unit, i64 rows) const {
  const float *scale = weight_.data, *shift = bias_.data;
  for_vectors(rows, channels, [=](i64 p, i64 c) {
    store(out[p] + c, load(unit[p] + c) * load(scale + c) + load(shift + c));
  });
}

void RowNorm::backward(Tile dx, Tile dy, Tile unit, const float* factors, i64 rows,
                       LongSum& dparameters, Tile more) const {
  for (i64 c = 0; c < channels; c += kLanes) {
    const Vec scale = load(weight_.data + c);
    Vec dscale{}, dshift{};
    for (i64 p = 0; p < rows; ++p) {
      const Vec value = load(dy[p] + c);
      dscale += value * load(unit[p] + c), dshift += value;
      store(dy[p] + c, value * scale);
    }
    add_to(dparameters[0] + c, dscale), add_to(dparameters[1] + c, dshift);
  }
  dparameters.count(rows);
  float along[kPixels], mean[kPixels] = {};
  const float share = 1.f / channels;
  for_row_sums(
      rows, channels, [=](i64 p, i64 c) { return load(dy[p] + c) * load(unit[p] + c); },
      [&](i64 p, Vec total) { store(along + p, total * share); });
  if (centred_)
    for_row_sums(
        rows, channels, [=](i64 p, i64 c) { return load(dy[p] + c); },
        [&](i64 p, Vec total) { store(mean + p, total * share); });
  for_vectors(rows, channels, [&](i64 p, i64 c) {
    const Vec value = (load(dy[p] + c) - mean[p] - load(unit[p] + c) * along[p]) * factors[p];
    store(dx[p] + c, more.data ? value + load(more[p] + c) : value);
  });
}

void channel_norm(const View& out, const View& x, const Norm& parameters) {
  advise_huge_pages(out);
  const PixelBlocks blocks(x);
  const RowNorm norm(parameters);
  parallel_for(blocks.count, grain_for(16 * kPixels * norm.channels), [&](i64 begin, i64 end) {
    const Scratch spare(kPixels, norm.channels);
    blocks.visit(begin, end, [&](i64 b, Range pixels) {
      const Destination y(out[b], pixels, spare);
      norm.apply(y, borrow(x[b], pixels, all_columns(x), spare), pixels.count);
      y.commit();
    });
  });
}

void channel_norm_backward(const View& dx, const View& dweight, const View& dbias, const View& x,
                           const Norm& parameters, const View& dy, const View& extra) {
  advise_huge_pages(dx);
  const PixelBlocks blocks(x);
  const RowNorm norm(parameters);
  const Range channels = all_columns(x);
  const auto run = [&](Sums& sums, i64 begin, i64 end) {
    const Scratch unit(kPixels, channels.count), g(kPixels, channels.count),
        spare(kPixels, channels.count);
    float factors[kPixels];
    blocks.visit(begin, end, [&](i64 b, Range pixels) {
      norm.standardise(unit, borrow(x[b], pixels, channels, unit), pixels.count, factors);
      read(dy[b], pixels, channels, g);
      const Destination result(dx[b], pixels, g);
      norm.backward(result, g, unit, factors, pixels.count, sums[0],
                    extra ? borrow(extra[b], pixels, channels, spare) : Tile{});
      result.commit();
    });
  };
  const Sums totals = parallel_sums(blocks.count, grain_for(32 * blocks.largest * channels.count),
                                    {{2, channels.count}}, run);
  write_all(dweight, totals[0]), write_all(dbias, totals[0].from(1));
}

}  // namespace scanfuse
