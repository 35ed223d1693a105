// The Fourier unit's channel mix, ReLU and Hermitian step. Threads take whole columns of the
// spectrum, as tiles whose rows hold the channels' real parts and then their imaginary parts. While
// a column is in cache it is also transformed, and transformed back.
#include "../common/spectral.h"

#include "activations.h"
#include "fft.h"
#include "kernels.h"
#include "sums.h"

namespace scanfuse {
namespace {

using ColumnFft = std::shared_ptr<const Fft>;  // none if the library has made the whole transform

ColumnFft column_fft(i64 height, i64 width) {
  return has_fft(height, width) ? Fft::of_length(height) : nullptr;
}

class Column : public Scratch {
 public:
  Column(const View& spectrum, const ColumnFft& fft)
      : Scratch(spectrum.shape[1], 2 * padded(spectrum.shape[3])),
        height(spectrum.shape[1]),
        spectrum_(spectrum),
        fft_(fft),
        line_(height, Fft::kPitch),
        spare_(fft ? fft->spare_rows() : 0, Fft::kPitch) {}

  // Columns are numbered through the batch.
  void read_from(i64 column) const {
    for (i64 c = 0; c < pitch / 2; c += kLanes) {
      const auto own = [&](int part) { return from(0, part * pitch / 2 + c); };
      for (int part = 0; part < 2; ++part)
        read(plane(column, part), {0, height}, block(c, kLanes, spectrum_.shape[3]),
             fft_ ? line_.from(0, part * kLanes) : own(part));
      if (!fft_) continue;
      fft_->run(line_.data, spare_.data);
      for_points([rows = fft_->rows.data(), line = Tile(line_), re = own(0), im = own(1)](i64 f) {
        store(re[f], load(line[rows[f]])), store(im[f], load(line[rows[f]] + kLanes));
      });
    }
  }

  // Takes the Hermitian step first.
  void write_to(i64 column, i64 width) const {
    const Tile values = *this;
    if (is_own_mirror(column % spectrum_.shape[2], width))
      for_vectors(height / 2 + 1, pitch, [&](i64 y, i64 c) {
        float *here = values[y] + c, *there = values[mirror_row(y, height)] + c;
        const Vec first = load(here), second = load(there);
        store(here, hermitian_part(first, second, c >= pitch / 2)),
            store(there, hermitian_part(second, first, c >= pitch / 2));
      });
    for (i64 c = 0; c < pitch / 2; c += kLanes) {
      const auto own = [&](int part) { return from(0, part * pitch / 2 + c); };
      if (fft_) {
        for_points([line = Tile(line_), re = own(0), im = own(1)](i64 f) {
          store(line[f], load(im[f])), store(line[f] + kLanes, load(re[f]));
        });
        fft_->run(line_.data, spare_.data);
      }
      const Rows rows = fft_ ? Rows::listed(fft_->frequencies.data(), height) : Rows(0, height);
      for (int part = 0; part < 2; ++part)
        write(plane(column, part), rows, block(c, kLanes, spectrum_.shape[3]),
              fft_ ? line_.from(0, (1 - part) * kLanes) : own(part));
    }
  }

  void want(Lookahead& ahead, i64 column) const {
    if (column < spectrum_.shape[0] * spectrum_.shape[2])
      for (int part = 0; part < 2; ++part) ahead.add(plane(column, part), {0, height});
  }

  const i64 height;

 private:
  View plane(i64 column, int part) const {
    return select(select(spectrum_[column / spectrum_.shape[2]], 1, column % spectrum_.shape[2]), 2,
                  part);
  }

  template <class Body>
  SF_INLINE void for_points(Body body) const {
    for (i64 f = 0, count = height; f < count; ++f) body(f);
  }

  const View& spectrum_;
  const ColumnFft& fft_;
  const Scratch line_, spare_;
};

// The (2·C) channels of one part, along an axis where the parts alternate.
View of_part(View view, int axis, int part) {
  view = narrow(view, axis, {part, view.shape[axis] / 2});
  view.stride[axis] *= 2;
  return view;
}

// Where input i, whose parts alternate, lies in a tile of `count` inputs.
i64 place_of(i64 i, i64 count) { return i % 2 * (count / 2) + i / 2; }

struct Mix {
  const i64 outputs, inputs;  // with both parts, each padded
  Scratch forward, bias;

  Mix(const View& weight, const View& biases)
      : outputs(2 * padded(weight.shape[0] / 2)),
        inputs(2 * padded(weight.shape[1] / 2)),
        forward(Scratch::zeros(inputs, outputs)),
        bias(Scratch::zeros(1, outputs)) {
    const Scratch alternating(weight.shape[1], outputs);
    for (int part = 0; part < 2; ++part) {
      read(transposed(of_part(weight, 0, part)), {0, weight.shape[1]}, {0, weight.shape[0] / 2},
           alternating.from(0, part * outputs / 2));
      if (biases)
        read(of_part(biases, 0, part), {0, 1}, {0, biases.shape[0] / 2},
             bias.from(0, part * outputs / 2));
    }
    for (i64 i = 0; i < weight.shape[1]; ++i)
      std::copy_n(alternating[i], outputs, forward[place_of(i, inputs)]);
  }

  // Meanwhile it asks for that column of the spectra that are wanted next.
  void apply(Tile out, const Column& x, Lookahead& ahead, i64 next,
             std::initializer_list<const Column*> wanted) const {
    ahead.clear();
    for (const Column* spectrum : wanted) spectrum->want(ahead, next);
    ahead.spread_over(gemm_turns(x.height, inputs, outputs));
    gemm(out, x, forward, x.height, inputs, outputs, repeated(bias.data), &ahead);
  }
};

}  // namespace

void spectral_mix(const View& out, const View& spectrum, const View& weight, const View& bias,
                  i64 width) {
  const Mix mix(weight, bias);
  const i64 height = spectrum.shape[1], columns = spectrum.shape[2];
  const ColumnFft fft = column_fft(height, width);
  parallel_for(spectrum.shape[0] * columns, grain_for(height * mix.inputs * mix.outputs),
               [&](i64 begin, i64 end) {
                 const Column x(spectrum, fft), y(out, fft);
                 Lookahead ahead;
                 for (i64 i = begin; i < end; ++i) {
                   x.read_from(i);
                   mix.apply(y, x, ahead, i + 1, {&x});
                   for_vectors(height, mix.outputs, [tile = Tile(y)](i64 row, i64 c) {
                     store(tile[row] + c, relu(load(tile[row] + c)));
                   });
                   y.write_to(i, width);
                 }
               });
}

void spectral_mix_backward(const View& dspectrum, const View& dweight, const View& dbias,
                           const View& spectrum, const View& dout, const View& weight,
                           const View& bias, i64 width) {
  const Mix mix(weight, bias);
  const i64 height = spectrum.shape[1], columns = spectrum.shape[2];
  const ColumnFft fft = column_fft(height, width);
  const Scratch backward(mix.outputs, mix.inputs);
  transpose(backward, mix.forward, mix.inputs, mix.outputs);
  const auto run = [&](Sums& sums, i64 begin, i64 end) {
    const Column x(spectrum, fft), g(dout, fft), dx(dspectrum, fft);
    Lookahead ahead;
    const Scratch counted(height, mix.outputs);
    for (i64 i = begin; i < end; ++i) {
      x.read_from(i);
      g.read_from(i);
      mix.apply(counted, x, ahead, i + 1, {&x, &g});
      const float times = is_own_mirror(i % columns, width) ? 1.f : 2.f;
      for_vectors(height, mix.outputs, [&](i64 row, i64 c) {
        const Vec passed = load(counted[row] + c) <= 0.f ? Vec{} : load(g[row] + c);
        store(g[row] + c, passed), store(counted[row] + c, passed * times);
      });
      sums[0].add_products(x, counted, height);
      if (dbias) sums[1].add_rows(counted, height);
      gemm(dx, g, backward, height, mix.outputs, mix.inputs);
      dx.write_to(i, width);
    }
  };
  const Sums totals =
      parallel_sums(spectrum.shape[0] * columns, grain_for(3 * height * mix.inputs * mix.outputs),
                    {{mix.inputs, mix.outputs}, {1, mix.outputs}}, run);
  const Scratch alternating(weight.shape[1], mix.outputs);
  for (i64 i = 0; i < weight.shape[1]; ++i)
    std::copy_n(totals[0][place_of(i, mix.inputs)], mix.outputs, alternating[i]);
  for (int part = 0; part < 2; ++part) {
    write_all(transposed(of_part(dweight, 0, part)), alternating.from(0, part * mix.outputs / 2));
    if (dbias) write_all(of_part(dbias, 0, part), totals[1].from(0, part * mix.outputs / 2));
  }
}

}  // namespace scanfuse
