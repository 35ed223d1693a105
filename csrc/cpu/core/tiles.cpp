#include "cpu/core/tiles.h"

namespace scanfuse {
namespace {

// For AVX2, GCC makes several times as many instructions of the generic forms.
#if defined(__AVX2__) && !defined(__AVX512F__)
Bits extend(HalfBits v) { return Bits(_mm256_cvtepu16_epi32(__m128i(v))); }
HalfBits shorten(Bits v) {
  return HalfBits(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(v)),
                                   _mm256_extracti128_si256(__m256i(v), 1)));
}
#else
Bits extend(HalfBits v) { return __builtin_convertvector(v, Bits); }
HalfBits shorten(Bits v) { return __builtin_convertvector(v, HalfBits); }
#endif

// Each codec turns a vector of stored values into floats and back, rounding to nearest even.
struct Float32 {
  using Stored = float;
  using Packed = Vec;
  static Vec widen(Vec v) { return v; }
  static Vec narrow(Vec v) { return v; }
};

struct BFloat16 {
  using Stored = std::uint16_t;
  using Packed = HalfBits;
  static Vec widen(HalfBits v) { return Vec(extend(v) << 16); }
  static HalfBits narrow(Vec v) {
    const Bits bits = Bits(v), rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    return shorten(v == v ? rounded : Bits{} + 0x7fc0);
  }
};

struct Float16 {
  using Stored = std::uint16_t;
  using Packed = HalfBits;
#if defined(__AVX512F__)
  static Vec widen(HalfBits v) { return _mm512_cvtph_ps(__m256i(v)); }
  static HalfBits narrow(Vec v) { return HalfBits(_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
#elif defined(__AVX2__)
  static Vec widen(HalfBits v) { return _mm256_cvtph_ps(__m128i(v)); }
  static HalfBits narrow(Vec v) { return HalfBits(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
#else
  static constexpr std::uint32_t kRebias = (127 - 15) << 23;
  static Vec widen(HalfBits v) {
    const Bits half = __builtin_convertvector(v, Bits), size = half & 0x7fff;
    const Bits tiny = Bits(__builtin_convertvector(IntVec(size), Vec) * 0x1p-24f);
    const Bits wide = size >= 0x7c00 ? size << 13 | 0x7f800000
                      : size < 0x400 ? tiny
                                     : (size << 13) + kRebias;
    return Vec(wide | (half & 0x8000) << 16);
  }
  static HalfBits narrow(Vec v) {
    const Vec size = abs(v);
    const Bits bits = Bits(size), normal = (bits - kRebias + 0xfff + ((bits >> 13) & 1)) >> 13;
    const Bits tiny = Bits(size + 0.5f) - Bits(splat(0.5f));  // the addition does the rounding
    const Bits special = v == v ? Bits{} + 0x7c00 : Bits{} + 0x7e00;
    const Bits half = size < 0x1p-14f ? tiny : size < 65536.f ? normal : special;
    return __builtin_convertvector(half | ((Bits(v) >> 16) & 0x8000), HalfBits);
  }
#endif
};

// Loads `count` ≤ kLanes values, `step` apart. The other lanes are zero.
template <class Codec>
SF_INLINE Vec get(const typename Codec::Stored* p, i64 step, i64 count) {
  typename Codec::Packed v{};
  if (step == 1 && count == kLanes) {
    std::memcpy(&v, p, sizeof v);
#if defined(__AVX512F__)
  } else if (step == 1) {
    const __mmask16 mask = (1u << count) - 1;
    if constexpr (sizeof *p == 4) v = _mm512_maskz_loadu_ps(mask, p);
    else v = HalfBits(_mm256_maskz_loadu_epi16(mask, p));
#else
  } else if (step == 1 && sizeof *p == 4) {
    if constexpr (sizeof *p == 4) v = SomeLanes(0, count).load(p, v);
#if defined(__AVX2__)
  } else if (step == 1) {  // whole pairs under a mask, and then the last value
    if constexpr (sizeof *p == 2) {
      const HalfBits lanes{0, 1, 2, 3, 4, 5, 6, 7};
      const auto wanted = (lanes | 1) < std::uint16_t(count);
      const auto pairs = _mm_maskload_epi32(reinterpret_cast<const int*>(p), __m128i(wanted));
      v = lanes == std::uint16_t(count - 1) ? v + p[count - 1] : HalfBits(pairs);
    }
#endif
#endif
  } else {
    typename Codec::Stored values[kLanes] = {};
    for (i64 i = 0; i < count; ++i) values[i] = p[i * step];
    std::memcpy(&v, values, sizeof v);
  }
  return Codec::widen(v);
}

template <class Codec>
SF_INLINE void put(typename Codec::Stored* p, i64 step, i64 count, Vec values, Write mode) {
  if (mode == Write::add) values += get<Codec>(p, step, count);
  const typename Codec::Packed v = Codec::narrow(values);
  if (step == 1 && count == kLanes) {
    std::memcpy(p, &v, sizeof v);
#if defined(__AVX512F__)
  } else if (step == 1) {
    const __mmask16 mask = (1u << count) - 1;
    if constexpr (sizeof *p == 4) _mm512_mask_storeu_ps(p, mask, v);
    else _mm256_mask_storeu_epi16(p, mask, __m256i(v));
#else
  } else if (step == 1 && sizeof *p == 4) {
    if constexpr (sizeof *p == 4) SomeLanes(0, count).store(p, v);
#endif
  } else {
    for (i64 i = 0; i < count; ++i) p[i * step] = v[i];
  }
}

struct Plane {
  char* data;
  i64 row_stride, column_stride;

  // Whether vectors are better loaded down the rows and transposed.
  bool is_column_major(Rows rows) const {
    return row_stride == 1 && column_stride != 1 && !rows.list;
  }
};

bool is_flat(const View& map) {
  return map.shape[0] == 1 || map.shape[1] == 1 || map.stride[0] == map.shape[1] * map.stride[1];
}

// Calls body(plane, rows, rows before these) for each evenly strided piece of `rows`.
template <class Body>
SF_INLINE void for_planes(const View& m, Rows rows, Range columns, Body body) {
  const i64 size = size_of(m.type), column_stride = m.stride[m.rank - 1];
  char* const data = m.data + columns.first * column_stride * size;
  if (m.rank < 3 || is_flat(m)) {
    const i64 row_stride = m.rank == 1                      ? 0
                           : m.rank == 2 || m.shape[1] == 1 ? m.stride[0]
                                                            : m.stride[1];
    return body(Plane{data, row_stride, column_stride}, rows, 0);
  }
  for (i64 done = 0; done < rows.count;) {
    const i64 y = (rows.first + done) / m.shape[1], x = (rows.first + done) % m.shape[1];
    const Rows run = block(x, rows.count - done, m.shape[1]);
    body(Plane{data + y * m.stride[0] * size, m.stride[1], column_stride}, run, done);
    done += run.count;
  }
}

// Calls body(row, column, rows, columns) for squares of a vector's width. Whole ones get constants.
template <class Body>
SF_INLINE void for_squares(i64 rows, i64 columns, Body body) {
  for (i64 c = 0; c < columns; c += kLanes)
    for (i64 r = 0; r < rows; r += kLanes) {
      const i64 height = std::min<i64>(kLanes, rows - r),
                width = std::min<i64>(kLanes, columns - c);
      if (height == kLanes && width == kLanes) body(r, c, kLanes, kLanes);
      else if (height == kLanes) body(r, c, kLanes, width);
      else body(r, c, height, width);
    }
}

// Calls body(row, its offset, column, step, count) for each vector of each row. Whatever is the
// same in every row is decided outside the loops. With `Overlap` a row may end with a whole vector
// that repeats some columns, as a part of one is slow to store without AVX-512.
template <bool Overlap, class Body>
SF_INLINE void for_runs(Plane plane, Rows rows, i64 columns, Body body) {
  const i64 step = columns == 1 ? 1 : plane.column_stride;
  const i64 whole = columns / kLanes * kLanes, rest = columns - whole;
  const auto each_row = [&](auto run) SF_INLINED {
    if (rows.list)
      for (i64 r = 0; r < rows.count; ++r) run(r, rows.list[r] * plane.row_stride);
    else
      for (i64 r = 0; r < rows.count; ++r) run(r, (rows.first + r) * plane.row_stride);
  };
  if (step != 1)
    each_row([&](i64 r, i64 at) SF_INLINED {
      for (i64 c = 0; c < columns; c += kLanes)
        body(r, at + c * step, c, step, std::min<i64>(kLanes, columns - c));
    });
  else if (columns < kLanes)
    each_row([&](i64 r, i64 at) SF_INLINED { body(r, at, 0, 1, columns); });
  else if (columns == kLanes)
    each_row([&](i64 r, i64 at) SF_INLINED { body(r, at, 0, 1, kLanes); });
  else
    each_row([&](i64 r, i64 at) SF_INLINED {
      for (i64 c = 0; c < whole; c += kLanes) body(r, at + c, c, 1, kLanes);
      if (rest == 0) return;
      if (Overlap && kLanes < 16) body(r, at + columns - kLanes, columns - kLanes, 1, kLanes);
      else body(r, at + whole, whole, 1, rest % kLanes);
    });
}

template <class Codec, Padding Pad>
void read_plane(Plane plane, Rows rows, i64 columns, Tile tile) {
  const auto* data = reinterpret_cast<const typename Codec::Stored*>(plane.data);
  const auto deposit = [=](i64 r, i64 c, i64 count, Vec v) SF_INLINED {
    put<Float32>(tile[r] + c, 1, Pad == Padding::zero ? kLanes : count, v, Write::set);
  };
  if (!plane.is_column_major(rows))
    return for_runs<Pad == Padding::keep>(
        plane, rows, columns, [=](i64 r, i64 at, i64 c, i64 step, i64 count) SF_INLINED {
          deposit(r, c, count, get<Codec>(data + at, step, count));
        });
  for_squares(rows.count, columns, [=](i64 r, i64 c, i64 height, i64 width) SF_INLINED {
    const auto* corner = data + c * plane.column_stride + rows.first + r;
    Vec square[kLanes];
    SF_UNROLL
    for (int i = 0; i < kLanes; ++i)
      square[i] = i < width ? get<Codec>(corner + i * plane.column_stride, 1, height) : Vec{};
    transpose(square);
    SF_UNROLL
    for (int i = 0; i < kLanes; ++i)
      if (i < height) deposit(r + i, c, width, square[i]);
  });
}

template <class Codec, Write Mode>
void write_plane(Plane plane, Rows rows, i64 columns, Tile tile) {
  auto* data = reinterpret_cast<typename Codec::Stored*>(plane.data);
  if (!plane.is_column_major(rows))
    return for_runs<Mode == Write::set>(
        plane, rows, columns, [=](i64 r, i64 at, i64 c, i64 step, i64 count) SF_INLINED {
          put<Codec>(data + at, step, count, load(tile[r] + c), Mode);
        });
  for_squares(rows.count, columns, [=](i64 r, i64 c, i64 height, i64 width) SF_INLINED {
    auto* corner = data + c * plane.column_stride + rows.first + r;
    Vec square[kLanes];
    SF_UNROLL
    for (int i = 0; i < kLanes; ++i) square[i] = i < height ? load(tile[r + i] + c) : Vec{};
    transpose(square);
    SF_UNROLL
    for (int i = 0; i < kLanes; ++i)
      if (i < width) put<Codec>(corner + i * plane.column_stride, 1, height, square[i], Mode);
  });
}

template <class Body>
SF_INLINE void with_codec(DType type, Body body) {
  if (type == DType::f32) body(Float32{});
  else if (type == DType::bf16) body(BFloat16{});
  else body(Float16{});
}

}  // namespace

void read(const View& matrix, Rows rows, Range columns, Tile tile, Padding padding) {
  for_planes(matrix, rows, columns, [&](Plane plane, Rows run, i64 done) {
    with_codec(matrix.type, [&](auto codec) {
      using Codec = decltype(codec);
      if (padding == Padding::zero)
        read_plane<Codec, Padding::zero>(plane, run, columns.count, tile.from(done));
      else read_plane<Codec, Padding::keep>(plane, run, columns.count, tile.from(done));
    });
  });
}

void write(const View& matrix, Rows rows, Range columns, Tile tile, Write mode) {
  for_planes(matrix, rows, columns, [&](Plane plane, Rows run, i64 done) {
    with_codec(matrix.type, [&](auto codec) {
      using Codec = decltype(codec);
      if (mode == Write::add)
        write_plane<Codec, Write::add>(plane, run, columns.count, tile.from(done));
      else write_plane<Codec, Write::set>(plane, run, columns.count, tile.from(done));
    });
  });
}

Tile in_place(const View& matrix, Range rows, Range columns) {
  Tile tile;
  if (matrix.type == DType::f32 && columns.count % kLanes == 0)
    for_planes(matrix, rows, columns, [&](Plane plane, Rows run, i64) {
      if (plane.column_stride == 1 && run.count == rows.count)
        tile = Tile{reinterpret_cast<float*>(plane.data), plane.row_stride}.from(run.first);
    });
  return tile;
}

Tile borrow(const View& matrix, Range rows, Range columns, Tile spare) {
  if (const Tile tile = in_place(matrix, rows, columns); tile.data) return tile;
  read(matrix, rows, columns, spare);
  return spare;
}

i64 row_count(const View& matrix) {
  i64 count = 1;
  for (int axis = 0; axis + 1 < matrix.rank; ++axis) count *= matrix.shape[axis];
  return count;
}

View narrow(View view, int axis, Range range) {
  view.data += range.first * view.stride[axis] * size_of(view.type);
  view.shape[axis] = range.count;
  return view;
}

void transpose(Tile out, Tile tile, i64 rows, i64 columns) {
  read_plane<Float32, Padding::zero>({reinterpret_cast<char*>(tile.data), 1, tile.pitch},
                                     {0, columns}, rows, out);
}

View transposed(View matrix) {
  if (matrix.rank == 2) {
    std::swap(matrix.shape[0], matrix.shape[1]);
    std::swap(matrix.stride[0], matrix.stride[1]);
  }
  return matrix;
}

void PixelBlocks::look_past(Lookahead& ahead, i64 b, Range done,
                            std::initializer_list<const View*> maps, i64 turns) const {
  ahead.clear();
  if (done.end() == pixels) return;
  const View* last = nullptr;
  for (const View* map : maps)
    if (is_beyond_cache(*map) && (!last || !is_same(*last, *map)))
      ahead.add((*(last = map))[b], block(done.end(), kPixels, pixels));
  ahead.spread_over(turns);
}

void Lookahead::add(const View& matrix, Rows rows, Range columns) {
  if (!matrix || rows.count <= 0) return;
  const i64 size = size_of(matrix.type);
  // Adds `count` runs of `length` elements, the i-th from element start(i).
  const auto add_runs = [&](const char* data, i64 count, i64 length, auto start) {
    const std::size_t before = runs_.size();
    runs_.resize(before + count);
    for (i64 i = 0; i < count; ++i) {
      const auto first = reinterpret_cast<std::uintptr_t>(data + start(i) * size);
      runs_[before + i] = {first / kLine * kLine, first + length * size};
    }
    lines_ += count * ceil_div(length * size, kLine);
  };
  for_planes(matrix, rows, columns, [&](Plane plane, Rows run, i64) {
    const i64 length = plane.column_stride ? columns.count : 1;
    if (plane.is_column_major(run))
      add_runs(plane.data, columns.count, run.count,
               [&](i64 c) { return c * plane.column_stride + run.first; });
    else if (plane.column_stride <= 1 && plane.row_stride == length && !run.list)
      add_runs(plane.data, 1, run.count * length, [&](i64) { return run.first * length; });
    else if (plane.column_stride <= 1)
      add_runs(plane.data, run.count, length, [&](i64 r) { return run[r] * plane.row_stride; });
  });
}

}  // namespace scanfuse
