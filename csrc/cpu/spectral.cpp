// The Fourier unit's channel mix, ReLU and Hermitian step. Threads take whole columns of the
// spectrum, as tiles whose rows hold the channels' real parts and then their imaginary parts.
#include "../common/spectral.h"

#include "activations.h"
#include "gemm.h"
#include "kernels.h"

namespace scanfuse {
namespace {

class Column : public Scratch {
 public:
  explicit Column(const View& spectrum)
      : Scratch(spectrum.shape[1], 2 * padded(spectrum.shape[3])), height(spectrum.shape[1]), spectrum_(spectrum) {}

  void read_from(i64 b, i64 x) const {
    for (int part = 0; part < 2; ++part) read(plane(b, x, part), {0, height}, {0, spectrum_.shape[3]}, from(0, part * pitch / 2));
  }

  // Takes the Hermitian step first.
  void write_to(i64 b, i64 x, i64 width) const {
    const Tile values = *this;
    if (is_own_mirror(x, width))
      for_vectors(height / 2 + 1, pitch, [&](i64 y, i64 c) {
        float *here = values[y] + c, *there = values[mirror_row(y, height)] + c;
        const Vec first = load(here), second = load(there);
        store(here, hermitian_part(first, second, c >= pitch / 2)), store(there, hermitian_part(second, first, c >= pitch / 2));
      });
    for (int part = 0; part < 2; ++part) write_all(plane(b, x, part), values.from(0, part * pitch / 2));
  }

  const i64 height;

 private:
  View plane(i64 b, i64 x, int part) const { return select(select(spectrum_[b], 1, x), 2, part); }

  const View& spectrum_;
};

// The (2·C) channels of one part, along an axis where the parts alternate.
View of_part(View view, int axis, int part) {
  view = narrow(view, axis, {part, view.shape[axis] / 2});
  view.stride[axis] *= 2;
  return view;
}

// Calls body(one of the four blocks of a (2·outputs, 2·inputs) weight, its row, its column).
template <class Body>
void for_blocks(const View& weight, Body body) {
  for (int i = 0; i < 2; ++i)
    for (int j = 0; j < 2; ++j) body(of_part(of_part(weight, 0, i), 1, j), i * padded(weight.shape[0] / 2), j * padded(weight.shape[1] / 2));
}

struct Mix {
  const i64 outputs, inputs;  // with both parts, each padded
  Scratch backward, forward, bias;

  Mix(const View& weight, const View& biases)
      : outputs(2 * padded(weight.shape[0] / 2)), inputs(2 * padded(weight.shape[1] / 2)), backward(Scratch::zeros(outputs, inputs)),
        forward(inputs, outputs), bias(Scratch::zeros(1, outputs)) {
    for_blocks(weight, [&](const View& block, i64 row, i64 column) { read(block, all_rows(block), all_columns(block), backward.from(row, column)); });
    transpose(forward, backward, outputs, inputs);
    if (biases)
      for (int part = 0; part < 2; ++part) read(of_part(biases, 0, part), {0, 1}, {0, biases.shape[0] / 2}, bias.from(0, part * outputs / 2));
  }

  void apply(Tile out, const Column& x) const { gemm(out, x, forward, x.height, inputs, outputs, repeated(bias.data)); }
};

}  // namespace

void spectral_mix(const View& out, const View& spectrum, const View& weight, const View& bias, i64 width) {
  const Mix mix(weight, bias);
  const i64 height = spectrum.shape[1], columns = spectrum.shape[2];
  parallel_for(spectrum.shape[0] * columns, grain_for(height * mix.inputs * mix.outputs), [&](i64 begin, i64 end) {
    const Column x(spectrum), y(out);
    for (i64 i = begin; i < end; ++i) {
      x.read_from(i / columns, i % columns);
      mix.apply(y, x);
      for_vectors(height, mix.outputs, [tile = Tile(y)](i64 row, i64 c) { store(tile[row] + c, relu(load(tile[row] + c))); });
      y.write_to(i / columns, i % columns, width);
    }
  });
}

void spectral_mix_backward(const View& dspectrum, const View& dweight, const View& dbias, const View& spectrum, const View& dout, const View& weight,
                           const View& bias, i64 width) {
  const Mix mix(weight, bias);
  const i64 height = spectrum.shape[1], columns = spectrum.shape[2];
  const Slots slots(spectrum.shape[0] * columns, grain_for(3 * height * mix.inputs * mix.outputs));
  std::vector<LongSum> sums(slots.slots);  // (inputs, outputs), and a row for the bias
  slots.run([&](i64 slot, i64 begin, i64 end) {
    const Column x(spectrum), g(dout), dx(dspectrum);
    const Scratch counted(height, mix.outputs);
    LongSum& sum = sums[slot] = LongSum(mix.inputs + 1, mix.outputs);
    for (i64 i = begin; i < end; ++i) {
      x.read_from(i / columns, i % columns);
      g.read_from(i / columns, i % columns);
      mix.apply(counted, x);
      const float times = is_own_mirror(i % columns, width) ? 1.f : 2.f;
      for_vectors(height, mix.outputs, [&](i64 row, i64 c) {
        const Vec passed = load(counted[row] + c) <= 0.f ? Vec{} : load(g[row] + c);
        store(g[row] + c, passed), store(counted[row] + c, passed * times);
        add_to(sum[mix.inputs] + c, passed * times);
      });
      gemm(sum, Left::transposed(x), counted, mix.inputs, height, mix.outputs, sum);
      sum.count(height);
      gemm(dx, g, mix.backward, height, mix.outputs, mix.inputs);
      dx.write_to(i / columns, i % columns, width);
    }
  });
  const Tile total = combine(sums);
  for_blocks(dweight, [&](const View& block, i64 row, i64 column) { write_all(transposed(block), total.from(column, row)); });
  if (dbias)
    for (int part = 0; part < 2; ++part) write_all(of_part(dbias, 0, part), total.from(mix.inputs, part * mix.outputs / 2));
}

}  // namespace scanfuse
