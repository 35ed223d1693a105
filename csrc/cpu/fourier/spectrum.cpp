// Two real rows of a channel go through one complex FFT, and threads take runs of such pairs.
#include "cpu/fourier/spectrum.h"

#include <cmath>

#include "common/fourier.h"

namespace scanfuse {
namespace {

constexpr i64 kCached = 1 << 17;  // values

// Runs of `length` values lie end to end on the lanes of one vector after another. Calls
// body(run, its values, the first of their lanes) for the vector that starts at value `first`.
template <class Body>
SF_INLINE void for_pieces(i64 first, i64 runs, i64 length, Body body) {
  for (i64 run = first / length, lane = 0; lane < kLanes && run < runs; ++run) {
    const Range values = block(lane ? 0 : first % length, kLanes - lane, length);
    body(run, values, lane);
    lane += values.count;
  }
}

// Where the lanes of such a vector are in memory, given where each run starts.
class Pieces {
 public:
  template <class Start>
  SF_INLINE Pieces(i64 first, i64 runs, i64 length, Start start) {
    for_pieces(first, runs, length, [&](i64 run, Range values, i64 lane) {
      offsets_[count_] = start(run) + values.first - lane;
      lanes_[count_++] = SomeLanes(lane, values.count);
      whole_ = values.count == kLanes;
    });
  }

  SF_INLINE Vec get(const float* p) const {
    if (whole_) return load(p + offsets_[0]);
    Vec v{};
    for (int i = 0; i < count_; ++i) v = lanes_[i].load(p + offsets_[i], v);
    return v;
  }

  SF_INLINE void put(float* p, Vec v) const {
    if (whole_) return store(p + offsets_[0], v);
    for (int i = 0; i < count_; ++i) lanes_[i].store(p + offsets_[i], v);
  }

 private:
  i64 offsets_[kLanes];
  SomeLanes lanes_[kLanes];
  int count_ = 0;
  bool whole_ = false;
};

// The fewest runs, from `least`, that leave few lanes idle.
i64 runs_at_once(i64 channels, i64 least) {
  while (8 * padded(least * channels) > 9 * least * channels) ++least;
  return least;
}

// Rows come in pairs. An odd number of vectors keeps the columns out of one cache set.
i64 column_pitch(i64 height, i64 channels) {
  return (ceil_div(round_up(height, 2) * 2 * channels, kLanes) | 1) * kLanes;
}

View as_view(Tile tile, i64 rows, i64 columns) {
  return {reinterpret_cast<char*>(tile.data), DType::f32, 2, {rows, columns}, {tile.pitch, 1}};
}

struct RowWork {
  const Fft& fft;
  const Scratch line{fft.length + 1, Fft::kPitch}, spare{fft.spare_rows(), Fft::kPitch};
  Lookahead ahead{};
};

}  // namespace

Spectrum::Spectrum(const View& maps, i64 most_items)
    : height(maps.shape[1]),
      width(maps.shape[2]),
      channels(maps.shape[3]),
      items(most_items),
      values_(columns(), column_pitch(height, channels)) {
  advise_huge_pages(as_view(values_, columns(), values_.pitch));
}

// Calls body(work, the vector's pieces in a column, for_rows) for each vector of each pair of rows.
// for_rows(f) calls f(a row of the map, its channels, their place in `work.line`). The body makes a
// request of `work.ahead` per frequency.
template <class Body>
void Spectrum::for_row_vectors(const View& maps, Body body) const {
  const i64 per_item = ceil_div(height, 2), pairs = items * per_item, kept = width / 2 + 1;
  const i64 group = runs_at_once(channels, 1);
  const auto fft = Fft::of_length(width);
  const auto start = [&](i64 pair) {
    return pair / per_item * values_.pitch + pair % per_item * 4 * channels;
  };
  const auto rows_of = [&](i64 pair) { return block(pair % per_item * 2, 2, height); };
  const auto run = [&](i64 begin, i64 end) {
    RowWork work{*fft};
    for (i64 i = begin; i < end; ++i) {
      const Range own = block(i * group, group, pairs), next = block(own.end(), group, pairs);
      work.ahead.clear();
      for (i64 pair = next.first; pair < next.end() && columns() * values_.pitch > kCached;
           ++pair) {
        const Range rows = rows_of(pair);
        work.ahead.add(maps[pair / per_item], Range{rows.first * width, rows.count * width});
        work.ahead.add(
            as_view({values_.data + start(pair), items * values_.pitch}, kept, 4 * channels),
            {0, kept});
      }
      work.ahead.spread_over(kept * ceil_div(own.count * channels, kLanes));
      for (i64 first = 0; first < own.count * channels; first += kLanes) {
        const Pieces pieces(first, own.count, channels,
                            [&](i64 j) { return start(own.first + j); });
        body(work, pieces, [&](auto each) {
          for_pieces(first, own.count, channels, [&](i64 j, Range some, i64 lane) {
            const View map = maps[(own.first + j) / per_item];
            const Range rows = rows_of(own.first + j);
            each(map[rows.first], some, work.line.from(0, lane));
            each(rows.count == 2 ? map[rows.first + 1] : View{}, some,
                 work.line.from(0, kLanes + lane));
          });
        });
      }
    }
  };
  parallel_for(ceil_div(pairs, group), grain_for(200 * width * padded(group * channels)), run);
}

void Spectrum::transform_rows(const View& maps) {
  items = maps.shape[0];
  const float scale = float(0.5 / std::sqrt(double(height) * width));
  for_row_vectors(maps, [=](RowWork& work, const Pieces& pieces, auto for_rows) {
    const i64 length = width, part = channels, step = items * values_.pitch;
    for_rows([&](const View& row, Range some, Tile place) {
      if (row) return read(row, {0, length}, some, place, Padding::keep);
      for (i64 p = 0; p < length; ++p) SomeLanes(0, some.count).store(place[p], Vec{});
    });
    work.fft.run(work.line.data, work.spare.data);
    const Tile line = work.line;
    const i64* const rows = work.fft.rows.data();
    float* point = values_.data;
    for (i64 f = 0; 2 * f <= length; ++f, point += step) {
      work.ahead.request();
      const Complex z = Complex::at(line[rows[f]]) * scale,
                    mirror = Complex::at(line[rows[f ? length - f : 0]]) * scale;
      pieces.put(point, z.re + mirror.re), pieces.put(point + part, z.im - mirror.im);
      pieces.put(point + 2 * part, z.im + mirror.im),
          pieces.put(point + 3 * part, mirror.re - z.re);
    }
  });
}

void Spectrum::invert_rows(const View& maps) const {
  const float scale = float(1 / std::sqrt(double(height) * width));
  for_row_vectors(maps, [=](RowWork& work, const Pieces& pieces, auto for_rows) {
    const i64 length = width, part = channels, step = items * values_.pitch;
    const Tile line = work.line;
    const float* point = values_.data;
    for (i64 f = 0; 2 * f <= length; ++f, point += step) {  // conj(first) + i·conj(second)
      work.ahead.request();
      const float conjugate = is_own_mirror(f, length) ? 0.f : -scale;
      const Complex first{pieces.get(point) * scale, pieces.get(point + part) * conjugate};
      const Complex second{pieces.get(point + 2 * part) * scale,
                           pieces.get(point + 3 * part) * conjugate};
      first.plus_i_times(second).put(line[f]);
      if (f > 0) Complex{first.re + second.im, second.re - first.im}.put(line[length - f]);
    }
    work.fft.run(line.data, work.spare.data);
    for_rows([&](const View& row, Range some, Tile place) {
      if (row) write(row, Rows::listed(work.fft.frequencies.data(), length), some, place);
    });
  });
}

void Spectrum::want(Lookahead& ahead, Range some) const {
  if (columns() * values_.pitch > kCached)
    ahead.add(as_view(values_, columns(), values_.pitch), block(some.first, some.count, columns()));
}

i64 Points::columns_at_once(const Spectrum& spectrum) {
  const i64 wanted = runs_at_once(spectrum.channels, ceil_div(48, spectrum.height));
  return std::clamp<i64>(kCached / 4 / (spectrum.height * spectrum.channels), 1,
                         std::min(wanted, spectrum.columns()));
}

Points::Points(const Spectrum& like, i64 most_columns)
    : Scratch(most_columns * like.height, 2 * like.channels),
      fft_(Fft::of_length(like.height)),
      line_(like.height, Fft::kPitch),
      spare_(fft_->spare_rows(), Fft::kPitch) {}

// Calls body(a vector's pieces in the spectrum, and those of its two halves in this tile).
template <class Body>
void Points::for_column_vectors(const Spectrum& spectrum, Range columns, Body body) const {
  const auto in_spectrum = [&](i64 j) {
    return spectrum.column(columns.first + j) - spectrum.column(0);
  };
  const auto in_tile = [&](i64 j) { return j * spectrum.height * pitch; };
  const i64 channels = spectrum.channels;
  for (i64 first = 0; first < columns.count * channels; first += kLanes)
    body(Pieces(first, columns.count, channels, in_spectrum),
         Pieces(2 * first, columns.count, 2 * channels, in_tile),
         Pieces(2 * first + kLanes, columns.count, 2 * channels, in_tile));
}

void Points::transform(const Spectrum& spectrum, Range columns) const {
  const i64 height = spectrum.height, part = spectrum.channels, *const rows = fft_->rows.data();
  const Tile line = line_, points = *this, source{spectrum.column(0), 2 * part};
  for_column_vectors(
      spectrum, columns, [=](const Pieces& pieces, const Pieces& low, const Pieces& high) {
        for (i64 y = 0; y < height; ++y)
          Complex{pieces.get(source[y]), pieces.get(source[y] + part)}.put(line[y]);
        fft_->run(line.data, spare_.data);
        for (i64 f = 0; f < height; ++f) {
          const Complex z = Complex::at(line[rows[f]]);
          low.put(points[f], zip<0>(z.re, z.im)), high.put(points[f], zip<1>(z.re, z.im));
        }
      });
}

void Points::invert(const Spectrum& spectrum, Range columns) const {
  const i64 height = spectrum.height, part = spectrum.channels, *const rows = fft_->rows.data();
  const Tile line = line_, points = *this, target{spectrum.column(0), 2 * part};
  for_column_vectors(spectrum, columns,
                     [=](const Pieces& pieces, const Pieces& low, const Pieces& high) {
                       for (i64 f = 0; f < height; ++f) {
                         const Vec a = low.get(points[f]), b = high.get(points[f]);
                         Complex{unzip<1>(a, b), unzip<0>(a, b)}.put(line[f]);
                       }
                       fft_->run(line.data, spare_.data);
                       for (i64 y = 0; y < round_up(height, 2); ++y) {
                         const Complex z = y < height ? Complex::at(line[rows[y]]) : Complex{};
                         pieces.put(target[y], z.im), pieces.put(target[y] + part, z.re);
                       }
                     });
}

}  // namespace scanfuse
