// The Fourier unit. While a few columns of the spectrum are in cache they are transformed, mixed
// and transformed back. Threads take whole batch items where those are small, so that a spectrum
// never leaves their caches; or else they share the rows and the columns of one.
#include "common/fourier.h"
#include "cpu/core/activations.h"
#include "cpu/kernels.h"
#include "cpu/fourier/spectrum.h"
#include "cpu/core/sums.h"

namespace scanfuse {
namespace {

// The batch in parts, each of which has its spectra made at once.
struct Parts {
  i64 batch, items = 1, grain;
  bool apart;  // whether each thread takes its own

  Parts(const View& x, const View& y) : batch(x.shape[0]) {
    const i64 values = row_count(x[0]) * std::max(x.shape[3], y.shape[3]), threads = thread_count();
    apart = values <= 1 << 20 && (batch % threads == 0 || batch > 2 * threads);
    if (apart) items = std::clamp<i64>((1 << 15) / values, 1, ceil_div(batch, threads));
    grain = apart ? grain_for(values * (300 + 2 * y.shape[3])) : batch;
  }

  template <class Body>
  void visit(i64 begin, i64 end, Body body) const {
    for (i64 b = begin; b < end; b += items) body(block(b, items, end));
  }
};

struct Mix {
  const i64 outputs, inputs;  // with both parts
  const PackedMatrix matrix;
  const Scratch bias;
  const bool residual;

  Mix(const View& weight, const View& bias, bool residual)
      : outputs(weight.shape[0]),
        inputs(weight.shape[1]),
        matrix(transposed(weight)),
        bias(read_all(bias)),
        residual(residual) {}

  i64 grain(i64 points) const { return grain_for(points * (inputs + 100) * padded(outputs)); }

  // Meanwhile it asks for the next columns of these spectra.
  void apply(Tile out, Tile x, Range columns, Lookahead& ahead,
             std::initializer_list<const Spectrum*> wanted) const {
    const i64 points = columns.count * (*wanted.begin())->height;
    ahead.clear();
    for (const Spectrum* spectrum : wanted) spectrum->want(ahead, {columns.end(), columns.count});
    ahead.spread_over(gemm_turns(points, inputs, outputs));
    gemm(out, x, matrix, points, inputs, outputs, repeated(bias.data), &ahead);
  }
};

void mix_columns(const Spectrum& result, const Spectrum& spectrum, const Mix& mix) {
  const i64 group = Points::columns_at_once(spectrum), height = spectrum.height;
  parallel_for(
      ceil_div(spectrum.columns(), group), mix.grain(group * height), [&](i64 begin, i64 end) {
        const Points x(spectrum, group), y(result, group);
        Lookahead ahead;
        for (i64 i = begin; i < end; ++i) {
          const Range columns = block(i * group, group, spectrum.columns());
          x.transform(spectrum, columns);
          mix.apply(y, x, columns, ahead, {&spectrum});
          for_vectors(columns.count * height, mix.outputs,
                      [tile = Tile(y), from = Tile(x), residual = mix.residual](i64 p, i64 c) {
                        const Vec mixed = relu(load(tile[p] + c));
                        store(tile[p] + c, residual ? mixed + load(from[p] + c) : mixed);
                      });
          y.invert(result, columns);
        }
      });
}

// For the groups of columns [begin, end). The spectrum becomes its gradient.
void mix_columns_backward(Sums& sums, const Spectrum& spectrum, const Spectrum& incoming,
                          const Mix& mix, Right back, i64 begin, i64 end) {
  const i64 group = Points::columns_at_once(spectrum), height = spectrum.height;
  const Points x(spectrum, group), g(incoming, group);
  const Scratch counted(group * height, mix.outputs),
      apart(mix.residual ? group * height : 1, mix.outputs);
  const Tile masked = mix.residual ? Tile(apart) : Tile(g);
  Lookahead ahead;
  for (i64 i = begin; i < end; ++i) {
    const Range columns = block(i * group, group, spectrum.columns());
    const i64 points = columns.count * height;
    x.transform(spectrum, columns), g.transform(incoming, columns);
    mix.apply(counted, x, columns, ahead, {&spectrum, &incoming});
    for (i64 j = 0; j < columns.count; ++j) {
      const float times =
          is_own_mirror((columns.first + j) / spectrum.items, spectrum.width) ? 1.f : 2.f;
      for_vectors(height, mix.outputs,
                  [=, mixed = counted.from(j * height), dy = g.from(j * height),
                   out = masked.from(j * height)](i64 p, i64 c) {
                    const Vec passed = load(mixed[p] + c) <= 0.f ? Vec{} : load(dy[p] + c);
                    store(out[p] + c, passed), store(mixed[p] + c, passed * times);
                  });
    }
    sums[0].add_products(counted, x, points);
    if (mix.bias.data) sums[1].add_rows(counted, points);
    gemm(x, masked, back, points, mix.outputs, mix.inputs, mix.residual ? Tile(g) : Tile{});
    x.invert(spectrum, columns);
  }
}

}  // namespace

void fourier_forward(const View& out, const View& x, const View& weight, const View& bias,
                     bool residual) {
  advise_huge_pages(out);
  const Mix mix(weight, bias, residual);
  const Parts parts(x, out);
  parallel_for(parts.batch, parts.grain, [&](i64 begin, i64 end) {
    const bool in_place = mix.inputs == mix.outputs;
    Spectrum spectrum(x, parts.items), other(out, in_place ? 0 : parts.items);
    Spectrum& mixed = in_place ? spectrum : other;
    parts.visit(begin, end, [&](Range items) {
      spectrum.transform_rows(narrow(x, 0, items));
      mixed.items = items.count;
      mix_columns(mixed, spectrum, mix);
      mixed.invert_rows(narrow(out, 0, items));
    });
  });
}

void fourier_backward(const View& dx, const View& dweight, const View& dbias, const View& x,
                      const View& weight, const View& bias, bool residual, const View& dy) {
  advise_huge_pages(dx);
  const Mix mix(weight, bias, residual);
  const PackedMatrix back(weight);
  const Parts parts(x, dy);
  const std::vector<std::pair<i64, i64>> shapes{{mix.outputs, mix.inputs}, {1, mix.outputs}};
  const auto run = [&](Sums& sums, i64 begin, i64 end) {
    Spectrum spectrum(x, parts.items), incoming(dy, parts.items);
    parts.visit(begin, end, [&](Range items) {
      spectrum.transform_rows(narrow(x, 0, items)), incoming.transform_rows(narrow(dy, 0, items));
      const i64 group = Points::columns_at_once(spectrum),
                groups = ceil_div(spectrum.columns(), group);
      const auto some = [&](Sums& own, i64 first, i64 last) {
        mix_columns_backward(own, spectrum, incoming, mix, back, first, last);
      };
      if (parts.apart) some(sums, 0, groups);
      else add(sums, parallel_sums(groups, mix.grain(3 * group * spectrum.height), shapes, some));
      spectrum.invert_rows(narrow(dx, 0, items));
    });
  };
  const Sums totals = parallel_sums(parts.batch, parts.grain, shapes, run);
  write_all(dweight, totals[0]), write_all(dbias, totals[1]);
}

}  // namespace scanfuse
