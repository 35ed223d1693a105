// The three products of a map, the centroids and their scores: matching, gathering and spreading.
//
// Threads take blocks of a region's pixels. A block's scores become a dense (heads·K, pixels) tile
// in cache, in hard mode too, so each product is one call of the matrix micro-kernel. Matching
// puts pixels on the lanes, so that norms and the best of K need no sums across lanes.
#include "common/cluster.h"

#include "cpu/kernels.h"
#include "cpu/core/sums.h"

namespace scanfuse {
namespace {

constexpr i64 kBlock = 64;    // pixels
constexpr i64 kShare = 4096;  // pixels of a region that a thread takes at once

template <class T>
SF_INLINE void move(T* to, i64 to_step, const T* from, i64 from_step, i64 count) {
  if (to_step == 1 && from_step == 1) std::copy_n(from, count, to);
  else
    for (i64 i = 0; i < count; ++i) to[i * to_step] = from[i * from_step];
}

// A block of pixels of one region of one batch item.
struct Block {
  i64 b, index;
  Region region;
  Range pixels;
  i64 y0 = pixels.first / region.width, x0 = pixels.first % region.width;

  View of(const View& maps) const {
    return narrow(narrow(maps[b], 0, {region.top, region.height}), 1, {region.left, region.width});
  }

  // Calls body(p, pixel p's element, the step to the next, count) for each row of an (H, W) plane.
  template <class T, class Body>
  SF_INLINE void for_runs(const View& plane, Body body) const {
    for (i64 p = 0, y = y0, x = x0, count; p < pixels.count; p += count, ++y, x = 0) {
      count = std::min(pixels.count - p, region.width - x);
      body(p,
           plane.as<T>() + (region.top + y) * plane.stride[0] + (region.left + x) * plane.stride[1],
           plane.stride[1], count);
    }
  }

  template <class T>
  void get(T* values, const View& plane) const {
    for_runs<T>(plane, [&](i64 p, const T* element, i64 step, i64 count) {
      move(values + p, 1, element, step, count);
    });
  }

  template <class T>
  void put(const View& plane, const T* values) const {
    for_runs<T>(plane, [&](i64 p, T* element, i64 step, i64 count) {
      move(element, step, values + p, 1, count);
    });
  }
};

struct Shares {
  i64 height, width, fold, per_region, count;

  Shares(const View& maps, i64 fold)
      : height(maps.shape[1]),
        width(maps.shape[2]),
        fold(fold),
        per_region(ceil_div(largest(), kShare)),
        count(maps.shape[0] * fold * fold * per_region) {
    if (count < thread_count() && largest() >= 4 * kBlock) per_region *= 4, count *= 4;
  }

  i64 largest() const { return ceil_div(height, fold) * ceil_div(width, fold); }
  i64 grain(i64 cost_per_pixel) const { return grain_for(cost_per_pixel * largest() / per_region); }

  template <class Body>
  void visit(i64 share, Body body) const {
    const i64 index = share / per_region % (fold * fold), part = share % per_region;
    const Region region(index, fold, height, width);
    const i64 blocks = ceil_div(region.pixels(), kBlock);
    for (i64 i = blocks * part / per_region; i < blocks * (part + 1) / per_region; ++i)
      body(Block{share / per_region / (fold * fold), index, region,
                 block(i * kBlock, kBlock, region.pixels())});
  }
};

// The (heads·K, C) matrix of a block's region in a (batch, regions, heads·K, C) tensor.
class RegionMatrix : public Scratch {
 public:
  explicit RegionMatrix(const View& tensor)
      : Scratch(tensor.shape[2], tensor.shape[3]), tensor_(tensor) {}

  void load_for(const Block& block) {
    if (block.b == b_ && block.index == index_) return;
    const View matrix = tensor_[b_ = block.b][index_ = block.index];
    read(matrix, all_rows(matrix), all_columns(matrix), *this);
  }

 private:
  const View& tensor_;
  i64 b_ = -1, index_ = -1;
};

// An index that is no centroid's gives its pixel no score.
void read_scores(Tile dense, const Block& block, const View& scores, const View& indices,
                 i64 rows) {
  const i64 planes = scores.shape[1], centroids = rows / planes;
  alignas(64) float values[kBlock] = {};
  IntVec chosen[kBlock / kLanes] = {};
  for (i64 plane = 0; plane < planes; ++plane) {
    block.get(values, scores[block.b][plane]);
    if (indices) block.get(reinterpret_cast<std::int32_t*>(chosen), indices[block.b][plane]);
    for_vectors(centroids, kBlock, [&](i64 k, i64 p) {
      store(dense[plane * centroids + k] + p,
            chosen[p / kLanes] == int(k) ? load(values + p) : Vec{});
    });
  }
}

void fill_rows(Tile tile, i64 rows, const float* values, i64 step) {
  for_vectors(rows, kBlock,
              [&](i64 row, i64 p) { store(tile[row] + p, splat(values[row * step])); });
}

struct Match {
  const View &scores, &indices, &norms, &x, &probes, &probe_bias, &signs;
  const Scratch key_matrix, key_shift;
  const i64 channels = x.shape[3], rows = probes.shape[2],
            heads = (norms ? norms : scores).shape[1];
  const i64 centroids = rows / heads;
};

class Matcher {
 public:
  Matcher(const Match& m, i64 depth)
      : m(m),
        depth(depth),
        spare(kBlock, m.channels),
        lanes(m.channels, kBlock),
        dots(m.rows, kBlock),
        key(m.key_matrix.data ? depth : 0, kBlock),
        probe(m.probes) {}

  void run(const Block& block) {
    const i64 count = block.pixels.count, keys = m.key_matrix.data ? m.heads * depth : 0;
    const View map = block.of(m.x);
    transpose(lanes, borrow(map, block.pixels, {0, m.channels}, spare), count, m.channels);
    ahead.clear();
    ahead.add(map, scanfuse::block(block.pixels.end(), kBlock, block.region.pixels()));
    ahead.spread_over(gemm_turns(m.rows + keys, m.channels, count));
    probe.load_for(block);
    if (const View bias = m.probe_bias[block.b][block.index])
      fill_rows(dots, m.rows, bias.as<float>(), bias.stride[0]);
    gemm(dots, probe, lanes, m.rows, m.channels, count, m.probe_bias ? Tile(dots) : Tile{}, &ahead);
    for (i64 head = 0; head < m.heads; ++head) {
      const Tile own = dots.from(head * m.centroids);
      if (m.norms) divide_by_key(own, block, head);
      if (m.signs) put_best(own, block, head);
      else if (m.indices) put_chosen(own, block, head);
      else
        for (i64 k = 0; k < m.centroids; ++k)
          block.put(m.scores[block.b][head * m.centroids + k], own[k]);
    }
  }

 private:
  void divide_by_key(Tile own, const Block& block, i64 head) {
    const i64 count = block.pixels.count;
    if (m.key_matrix.data)
      gemm(key, m.key_matrix.from(head * depth), lanes, depth, m.channels, count, {}, &ahead);
    const Tile f = m.key_matrix.data ? Tile(key) : lanes.from(head * depth);
    Vec lengths[kBlock / kLanes] = {};
    for (i64 i = 0; i < depth; ++i) {
      const float shift = m.key_shift.data ? m.key_shift.data[head * depth + i] : 0.f;
      SF_UNROLL
      for (int j = 0; j < kBlock / kLanes; ++j) {
        const Vec v = load(f[i] + j * kLanes) + shift;
        lengths[j] += v * v;
      }
    }
    float values[kBlock];
    for (i64 p = 0; p < count; p += kLanes)
      store(values + p, max(splat(kNormFloor), sqrt(lengths[p / kLanes])));
    for_vectors(m.centroids, count,
                [&](i64 k, i64 p) { store(own[k] + p, load(own[k] + p) / load(values + p)); });
    block.put(m.norms[block.b][head], values);
  }

  void put_best(Tile own, const Block& block, i64 head) const {
    const float sign = m.signs.as<float>()[block.index * m.signs.stride[0]];
    IntVec winners[kBlock / kLanes];
    for (i64 p = 0; p < block.pixels.count; p += kLanes) {
      Vec best = load(own[0] + p);
      IntVec index{};
      for (i64 k = 1; k < m.centroids; ++k) {
        const IntVec wins = load(own[k] + p) * sign > best * sign;
        best = wins ? load(own[k] + p) : best, index = wins ? IntVec{} + int(k) : index;
      }
      store(own[0] + p, best), winners[p / kLanes] = index;
    }
    block.put(m.indices[block.b][head], reinterpret_cast<const std::int32_t*>(winners));
    block.put(m.scores[block.b][head], own[0]);
  }

  void put_chosen(Tile own, const Block& block, i64 head) const {
    std::int32_t chosen[kBlock];
    block.get(chosen, m.indices[block.b][head]);
    for (i64 p = 0; p < block.pixels.count; ++p)
      own[0][p] = chosen[p] >= 0 && chosen[p] < m.centroids ? own[chosen[p]][p] : 0.f;
    block.put(m.scores[block.b][head], own[0]);
  }

  const Match& m;
  const i64 depth;  // of a head's key
  const Scratch spare, lanes, dots, key;
  RegionMatrix probe;
  Lookahead ahead;
};

}  // namespace

void cluster_match(const View& scores, const View& indices, const View& norms, const View& x,
                   const View& probes, const View& probe_bias, const View& key_weight,
                   const View& key_bias, const View& signs, i64 fold) {
  const Shares shares(x, fold);
  const Match m{scores,
                indices,
                norms,
                x,
                probes,
                probe_bias,
                signs,
                read_all(key_weight),
                read_all(key_bias)};
  const i64 keys = key_weight.shape[0];
  parallel_for(shares.count, shares.grain((m.rows + 8 + keys) * m.channels),
               [&](i64 begin, i64 end) {
                 Matcher matcher(m, (key_weight ? keys : m.channels) / m.heads);
                 for (i64 share = begin; share < end; ++share)
                   shares.visit(share, [&](const Block& block) { matcher.run(block); });
               });
}

void cluster_gather(const View& sums, const View& totals, const View& x, const View& scores,
                    const View& indices, i64 fold) {
  const Shares shares(x, fold);
  const Range channels = all_columns(x);
  const i64 rows = sums.shape[2], total_column = padded(channels.count);
  const Scratch parts(shares.count * rows,
                      total_column + kLanes);  // each row ends with its total, lane by lane

  parallel_for(shares.count, shares.grain((rows + 8) * channels.count), [&](i64 begin, i64 end) {
    const Scratch spare(kBlock, channels.count), dense(rows, kBlock), recent(rows, channels.count);
    for (i64 share = begin; share < end; ++share) {
      const Tile part = parts.from(share * rows);
      std::fill(part[0], part[rows], 0.f);
      shares.visit(share, [&](const Block& block) {
        read_scores(dense, block, scores, indices, rows);
        gemm(recent, dense, borrow(block.of(x), block.pixels, channels, spare), rows,
             block.pixels.count, channels.count);
        for_vectors(rows, channels.count,
                    [&](i64 row, i64 c) { add_to(part[row] + c, load(recent[row] + c)); });
        for_vectors(rows, kBlock, [&](i64 row, i64 p) {
          add_to(part[row] + total_column, load(dense[row] + p));
        });
      });
    }
  });

  parallel_for(shares.count / shares.per_region,
               grain_for(8 * shares.per_region * rows * parts.pitch), [&](i64 begin, i64 end) {
                 for (i64 i = begin; i < end; ++i) {
                   const Tile first = parts.from(i * shares.per_region * rows);
                   add_up_rows({first.data, rows * parts.pitch}, shares.per_region,
                               rows * parts.pitch);
                   write_all(sums[i / (fold * fold)][i % (fold * fold)], first);
                   const View total = totals[i / (fold * fold)][i % (fold * fold)];
                   for (i64 row = 0; row < rows; ++row)
                     total.as<float>()[row * total.stride[0]] =
                         sum_lanes(load(first[row] + total_column))[0];
                 }
               });
}

void cluster_spread(const View& out, const View& weights, const View& scores, const View& indices,
                    i64 fold, bool add) {
  if (!add) advise_huge_pages(out);
  const Shares shares(out, fold);
  const i64 rows = weights.shape[2], channels = weights.shape[3];
  parallel_for(shares.count, shares.grain((rows + 8) * channels), [&](i64 begin, i64 end) {
    const Scratch spare(kBlock, channels), dense(rows, kBlock);
    RegionMatrix matrix(weights);
    for (i64 share = begin; share < end; ++share)
      shares.visit(share, [&](const Block& block) {
        matrix.load_for(block);
        read_scores(dense, block, scores, indices, rows);
        const View map = block.of(out);
        const Destination result(map, block.pixels, spare);
        gemm(result, Left::transposed(dense), matrix, block.pixels.count, rows, channels,
             starting_point(result, add ? map : View{}, block.pixels, nullptr));
        result.commit();
      });
  });
}

void cluster_keys_backward(const View& dx, const View& dweight, const View& dbias, const View& x,
                           const View& weight, const View& bias, const View& factors) {
  const PixelBlocks blocks(x);
  const Range channels = all_columns(x), heads = all_columns(factors);
  const i64 keys = weight.shape[0], depth = keys / heads.count;
  const PackedMatrix to_keys(transposed(weight)), from_keys(weight);
  const Scratch shift = read_all(bias), head_of = Scratch::zeros(heads.count, keys);
  for (i64 head = 0; head < heads.count; ++head)
    std::fill_n(head_of[head] + head * depth, depth, 1.f);
  const auto run = [&](Sums& sums, i64 begin, i64 end) {
    const Scratch spare(blocks.largest, channels.count), by_head(blocks.largest, heads.count),
        by_key(blocks.largest, keys), key(blocks.largest, keys);
    Lookahead ahead;
    blocks.visit(begin, end, [&](i64 b, Range pixels) {
      const i64 rows = pixels.count;
      blocks.look_past(ahead, b, pixels, {&x, &dx}, gemm_turns(rows, channels.count, keys));
      const Tile values = borrow(x[b], pixels, channels, spare);
      gemm(key, values, to_keys, rows, channels.count, keys, repeated(shift.data), &ahead);
      read(factors[b], pixels, heads, by_head);
      gemm(by_key, by_head, head_of, rows, heads.count, keys);
      for_vectors(rows, keys, [to = Tile(key), by = Tile(by_key)](i64 p, i64 c) {
        store(to[p] + c, load(to[p] + c) * load(by[p] + c));
      });
      sums[0].add_products(key, values, rows);
      sums[1].add_rows(key, rows);
      const Destination result(dx[b], pixels, spare);
      gemm(result, key, from_keys, rows, keys, channels.count,
           starting_point(result, dx[b], pixels, nullptr));
      result.commit();
    });
  };
  const Sums totals =
      parallel_sums(blocks.count, grain_for(3 * blocks.largest * keys * padded(channels.count)),
                    {{keys, channels.count}, {1, keys}}, run);
  write_all(dweight, totals[0]), write_all(dbias, totals[1]);
}

}  // namespace scanfuse
