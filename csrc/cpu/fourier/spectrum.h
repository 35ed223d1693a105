// Half spectra of channels-last maps, and the transforms along their rows and columns.
//
// Channels lie on the lanes. Where they do not fill whole vectors, those of the next row, or of the
// next column, follow them.
#pragma once

#include "cpu/fourier/fft.h"

namespace scanfuse {

// Of a few batch items, transformed only along the rows. It is held column by column, and a point
// is its channels' real parts and then their imaginary parts.
class Spectrum {
 public:
  Spectrum(const View& maps, i64 most_items);

  // Both are scaled for an orthonormal 2D transform.
  void transform_rows(const View& maps);
  // The imaginary parts of a column that is its own mirror image are dropped, which is the
  // Hermitian step.
  void invert_rows(const View& maps) const;

  // Columns are numbered through the items, and then the frequencies.
  i64 columns() const { return items * (width / 2 + 1); }
  float* column(i64 index) const { return values_[index]; }
  void want(Lookahead& ahead, Range columns) const;

  const i64 height, width, channels;
  i64 items;

 private:
  template <class Body>
  void for_row_vectors(const View& maps, Body body) const;

  const Scratch values_;
};

// A few transformed columns, as a tile with a row per point in which the two parts alternate.
class Points : public Scratch {
 public:
  // How many columns to take at once.
  static i64 columns_at_once(const Spectrum& spectrum);

  Points(const Spectrum& like, i64 most_columns);

  void transform(const Spectrum& spectrum, Range columns) const;
  void invert(const Spectrum& spectrum, Range columns) const;

 private:
  template <class Body>
  void for_column_vectors(const Spectrum& spectrum, Range columns, Body body) const;

  const std::shared_ptr<const Fft> fft_;
  const Scratch line_, spare_;
};

}  // namespace scanfuse
