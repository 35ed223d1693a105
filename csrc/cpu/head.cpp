// One pass of MambaSR's head over the output pixels, none of whose wide values reach memory.
//
// Output pixels with the same four input cells form a patch. What a stage takes from those cells
// is computed once per patch, in a table, and blended per pixel; what it takes from earlier stages
// is a matrix product per block of pixels. Threads take runs of patches.
#include "cpu/core/activations.h"
#include "cpu/kernels.h"
#include "cpu/norm/norm.h"
#include "cpu/core/sums.h"

namespace scanfuse {
namespace {

constexpr i64 kPatches = 24;  // per table
constexpr float kStdEps = 1e-5f;

// The outputs along an axis, in runs that have the same two cells.
struct Runs {
  std::vector<i64> first, cells[2];  // `first` has one more entry, the end
  std::vector<float> offsets[2];

  // Output i of `count` sits at (2i + 1)·n / (2·count) among n cells.
  Runs(i64 n, i64 count) {
    for (i64 i = 0; i < count; ++i) {
      const i64 twice = (2 * i + 1) * n,
                after = (twice + count + n * count / 1000000) / (2 * count);
      const i64 pair[] = {std::clamp<i64>(after - 1, 0, n - 1), std::min(after, n - 1)};
      if (i == 0 || pair[0] != cells[0].back() || pair[1] != cells[1].back())
        first.push_back(i), cells[0].push_back(pair[0]), cells[1].push_back(pair[1]);
      for (int side = 0; side < 2; ++side)
        offsets[side].push_back(float(twice - (2 * pair[side] + 1) * count) / float(count));
    }
    first.push_back(count);
  }

  i64 size() const { return i64(cells[0].size()); }
};

struct Stage {
  static constexpr i64 kVectors = 5;  // the rows for the offsets dy−, dy+, dx−, dx+, and the bias
  i64 width, column;                  // `column` is its first in the tile of all stages
  PackedMatrix corners[4], earlier;
  Scratch vectors;
};

// One batch item's weights.
struct Stages : std::vector<Stage> {
  i64 columns = 0;

  Stages(const std::vector<View>& weights, i64 b, i64 channels, bool in_bfloat16)
      : std::vector<Stage>(weights.size()) {
    for (std::size_t s = 0; s < size(); ++s) {
      const View matrix = weights[s][b];
      Stage& stage = (*this)[s];
      stage.width = matrix.shape[1], stage.column = columns;
      for (int corner = 0; corner < 4; ++corner)
        stage.corners[corner] =
            PackedMatrix(narrow(matrix, 0, {corner * channels, channels}), in_bfloat16);
      stage.vectors = read_all(narrow(matrix, 0, {4 * channels, Stage::kVectors}));
      stage.earlier =
          PackedMatrix(narrow(matrix, 0, {4 * channels + Stage::kVectors, columns}), in_bfloat16);
      columns += stage.width;
    }
  }
};

// A block of output pixels.
struct Pixels {
  i64 count = 0, y[kPixels], x[kPixels], patch[kPixels];
};

void activate(Tile tile, i64 rows, i64 columns) {
  for_vectors(rows, columns, [=](i64 p, i64 c) { store(tile[p] + c, gelu(load(tile[p] + c))); });
}

class Pass {
 public:
  Pass(const View& features, const std::vector<View>& weights, i64 height, i64 width,
       bool in_bfloat16)
      : features(features),
        weights(weights),
        rows(features.shape[1], height),
        columns(features.shape[2], width),
        channels(features.shape[3]),
        tables_per_row(ceil_div(columns.size(), kPatches)),
        slots(rows.size() * tables_per_row, 1),
        in_bfloat16(in_bfloat16) {}

  // Calls finish(slot, pixels, the last stage before any activation) for each block of item b.
  template <class Finish>
  void run(i64 b, Finish finish) const {
    const Stages stages(weights, b, channels, in_bfloat16);
    slots.share_out([&](i64 slot, i64 begin, i64 end) {
      const Scratch cells(kPatches, channels), table(4 * kPatches, stages.columns + kLanes),
          values(kPixels, stages.columns + kLanes);
      Pixels pixels;
      const auto flush = [&] {
        evaluate(stages, pixels, table, values);
        finish(slot, pixels, values.from(0, stages.back().column));
        pixels.count = 0;
      };
      for (i64 i = begin; i < end; ++i) {
        const i64 run = i / tables_per_row, part = i % tables_per_row;
        const i64 first = columns.size() * part / tables_per_row,
                  count = columns.size() * (part + 1) / tables_per_row - first;
        for (int corner = 0; corner < 4; ++corner) {
          read(features[b][rows.cells[corner / 2][run]],
               Rows::listed(&columns.cells[corner % 2][first], count), {0, channels}, cells);
          for (const Stage& stage : stages)
            gemm(table.from(corner * kPatches, stage.column), cells, stage.corners[corner], count,
                 channels, stage.width);
        }
        for (i64 patch = 0; patch < count; ++patch)
          for (i64 y = rows.first[run]; y < rows.first[run + 1]; ++y)
            for (i64 x = columns.first[first + patch]; x < columns.first[first + patch + 1]; ++x) {
              pixels.y[pixels.count] = y, pixels.x[pixels.count] = x,
              pixels.patch[pixels.count] = patch;
              if (++pixels.count == kPixels) flush();
            }
        if (pixels.count > 0) flush();
      }
    });
  }

  const View& features;
  const std::vector<View>& weights;
  const Runs rows, columns;
  const i64 channels, tables_per_row;
  const Slots slots;
  const bool in_bfloat16;

 private:
  void evaluate(const Stages& stages, const Pixels& pixels, Tile table, Tile values) const {
    float factors[kPixels][8];
    for (i64 p = 0; p < pixels.count; ++p) {
      float *f = factors[p], total = 0.f;
      for (int side = 0; side < 2; ++side)
        f[4 + side] = rows.offsets[side][pixels.y[p]],
              f[6 + side] = columns.offsets[side][pixels.x[p]];
      for (int corner = 0; corner < 4; ++corner)
        total += f[3 - corner] = __builtin_fabsf(f[4 + corner / 2] * f[6 + corner % 2]) + 1e-9f;
      for (int corner = 0; corner < 4; ++corner) f[corner] /= total;
    }
    for (const Stage& stage : stages) {
      const Tile out = values.from(0, stage.column), vectors = stage.vectors;
      for (i64 p = 0; p < pixels.count; ++p) {
        Vec f[8];
        SF_UNROLL
        for (int i = 0; i < 8; ++i) f[i] = splat(factors[p][i]);
        const Tile corners{table[pixels.patch[p]] + stage.column, kPatches * table.pitch};
        for (i64 c = 0, width = stage.width; c < width; c += kLanes) {
          Vec sum = load(vectors[4] + c);
          SF_UNROLL
          for (int i = 0; i < 4; ++i)
            sum += f[i] * load(corners[i] + c) + f[4 + i] * load(vectors[i] + c);
          store(out[p] + c, sum);
        }
      }
      if (stage.column > 0)
        gemm(out, values, stage.earlier, pixels.count, stage.column, stage.width, out);
      if (&stage != &stages.back()) activate(out, pixels.count, stage.width);
    }
  }
};

}  // namespace

void head_moments(const View& moments, const View& features, const std::vector<View>& stages,
                  i64 height, i64 width, i64, bool in_bfloat16) {
  const Pass pass(features, stages, height, width, in_bfloat16);
  const i64 heads = moments.shape[1], depth = moments.shape[3],
            pitch = stages.back().shape[2] / (2 * heads);
  for (i64 b = 0; b < features.shape[0]; ++b) {
    Sums sums;
    for (i64 slot = 0; slot < pass.slots.count; ++slot)
      sums.emplace_back(heads * (depth + 2), depth);
    pass.run(b, [&](i64 slot, const Pixels& pixels, Tile values) {
      float factors[kPixels];
      for (i64 head = 0; head < heads; ++head) {
        const Tile sum = sums[slot].from(head * (depth + 2)), k = values.from(0, 2 * head * pitch),
                   v = k.from(0, pitch);
        for (const Tile t : {k, v}) {
          for_row_sums(
              pixels.count, depth, [=](i64 p, i64 c) { return load(t[p] + c) * load(t[p] + c); },
              [&](i64 p, Vec squares) {
                store(factors + p, 1.f / (sqrt(squares / float(depth - 1)) + kStdEps));
              });
          for (i64 c = 0; c < depth; c += kLanes) {
            Vec total{};
            for (i64 p = 0; p < pixels.count; ++p) {
              const Vec unit = load(t[p] + c) * factors[p];
              store(t[p] + c, unit), total += unit;
            }
            add_to(sum[depth + (t.data == v.data)] + c, total);
          }
        }
        gemm(sum, Left::transposed(k), v, depth, pixels.count, depth, sum);
      }
      sums[slot].count(pixels.count);
    });
    for (std::size_t slot = 1; slot < sums.size(); ++slot) sums[0] += sums[slot].finish();
    write_all(moments[b], sums[0].finish());
  }
}

void head_output(const View& out, const View& features, const std::vector<View>& stages,
                 const View& weight, const View& bias, i64, bool in_bfloat16) {
  advise_huge_pages(out);
  const Pass pass(features, stages, out.shape[1], out.shape[2], in_bfloat16);
  const i64 width = weight.shape[0], colours = weight.shape[1];
  const Scratch matrix = read_all(transposed(weight)), shift = read_all(bias);
  for (i64 b = 0; b < features.shape[0]; ++b)
    pass.run(b, [&, image = out[b]](i64, const Pixels& pixels, Tile values) {
      activate(values, pixels.count, width);
      for (i64 colour = 0; colour < colours; ++colour)
        for_row_sums(
            pixels.count, width,
            [&](i64 p, i64 c) { return load(values[p] + c) * load(matrix[colour] + c); },
            [&](i64 first, Vec sums) {
              for (i64 p = first; p < std::min(first + kLanes, pixels.count); ++p)
                image.as<float>()[pixels.y[p] * image.stride[0] + pixels.x[p] * image.stride[1] +
                                  colour * image.stride[2]] = sums[p - first] + shift.data[colour];
            });
    });
}

}  // namespace scanfuse
