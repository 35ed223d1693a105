// Sums of 1×1 convolutions, and their gradients. Threads take blocks of pixels, which stay in cache
// from the first term to the last.
#include "cpu/core/activations.h"
#include "cpu/kernels.h"
#include "cpu/norm/norm.h"
#include "cpu/core/sums.h"

namespace scanfuse {
namespace {

bool is_per_item(const Term& term) { return term.weight.rank == 3; }

// An item's (outputs, inputs).
View matrix_of(View weight, i64 b) {
  if (weight.rank == 3) return weight[b];
  weight.rank = std::min(weight.rank, 2);
  return weight;
}

i64 total_inputs(const std::vector<Term>& terms) {
  i64 inputs = 0;
  for (const Term& term : terms) inputs += term.x.shape[3];
  return inputs;
}

// Runs the items that share their weights together: body(first item, first block, blocks).
template <class Body>
void for_shared_weights(const std::vector<Term>& terms, const PixelBlocks& blocks, Body body) {
  const i64 each = is_per_item(terms[0]) ? blocks.per_item : blocks.count;
  for (i64 first = 0; first < blocks.count; first += each)
    body(first / blocks.per_item, first, each);
}

// One block of a term's map, before and after its gate.
class Operand {
 public:
  Operand(i64 rows, i64 channels)
      : raw_(rows, channels), gated_(rows, channels), gate_(1, std::max(rows, channels)) {}

  // A map that the last term read is not read again.
  void read(const Term& term, const Term* last, i64 b, Range pixels) {
    term_ = &term, rows_ = pixels.count;
    const Range channels = all_columns(term.x);
    if (!last || !is_same(last->x, term.x)) raw = borrow(term.x[b], pixels, channels, raw_);
    if (term.by_channel) scanfuse::read(term.by_channel[b], {0, 1}, channels, gate_);
    if (term.by_pixel) scanfuse::read(term.by_pixel[b], {0, 1}, pixels, gate_);
    gated = apply_gate(gated_, raw);
  }

  // Returns where the result is: in `out`, or without a gate in x itself.
  Tile apply_gate(Tile out, Tile x) const {
    const float* const gate = gate_.data;
    const i64 channels = term_->x.shape[3];
    if (term_->by_channel)
      for_vectors(rows_, channels,
                  [=](i64 p, i64 c) { store(out[p] + c, load(x[p] + c) * load(gate + c)); });
    else if (term_->by_pixel)
      for_vectors(rows_, channels,
                  [=](i64 p, i64 c) { store(out[p] + c, load(x[p] + c) * gate[p]); });
    else return x;
    return out;
  }

  Tile raw, gated;

 private:
  const Scratch raw_, gated_, gate_;
  const Term* term_ = nullptr;
  i64 rows_ = 0;
};

}  // namespace

void copy(const View& out, const View& x) {
  advise_huge_pages(out);
  const PixelBlocks blocks(x);
  const Range channels = all_columns(x);
  parallel_for(blocks.count, grain_for(8 * kPixels * channels.count), [&](i64 begin, i64 end) {
    const Scratch spare(kPixels, channels.count);
    blocks.visit(begin, end, [&](i64 b, Range pixels) {
      write(out[b], pixels, channels, borrow(x[b], pixels, channels, spare));
    });
  });
}

void pointwise(const View& out, const std::vector<Term>& terms, const View& residual,
               bool with_relu, bool in_bfloat16) {
  if (out.data != residual.data) advise_huge_pages(out);
  const PixelBlocks blocks(out);
  const i64 inputs = total_inputs(terms), outputs = out.shape[3];
  Scratch bias;
  for (const Term& term : terms)
    if (term.bias && bias.data) bias += read_all(term.bias);
    else if (term.bias) bias = read_all(term.bias);
  for_shared_weights(terms, blocks, [&](i64 item, i64 first, i64 count) {
    std::vector<PackedMatrix> matrices;
    for (const Term& term : terms)
      matrices.emplace_back(transposed(matrix_of(term.weight, item)), in_bfloat16);
    const auto run = [&](i64 begin, i64 end) {
      const Scratch result(blocks.largest, outputs);
      Operand x(blocks.largest, inputs);
      Lookahead ahead;
      blocks.visit(first + begin, first + end, [&](i64 b, Range pixels) {
        blocks.look_past(ahead, b, pixels, {&terms.front().x, &terms.back().x, &residual, &out},
                         gemm_turns(kPixels, inputs, outputs));
        const Destination y(out[b], pixels, result);
        Tile start = starting_point(y, residual[b], pixels, bias.data);
        for (std::size_t i = 0; i < terms.size(); ++i, start = y) {
          x.read(terms[i], i ? &terms[i - 1] : nullptr, b, pixels);
          gemm(y, x.gated, matrices[i], pixels.count, terms[i].x.shape[3], outputs, start, &ahead);
        }
        if (with_relu)
          for_vectors(pixels.count, outputs, [tile = Tile(y)](i64 p, i64 c) {
            store(tile[p] + c, relu(load(tile[p] + c)));
          });
        y.commit();
      });
    };
    parallel_for(count, grain_for(blocks.largest * (inputs + 8) * padded(outputs)), run);
  });
}

void pointwise_backward(const std::vector<Term>& grads, const std::vector<Term>& terms,
                        const View& dy, bool in_bfloat16) {
  const PixelBlocks blocks(dy);
  const i64 inputs = total_inputs(terms), outputs = dy.shape[3];
  std::vector<std::pair<i64, i64>> shapes;  // of each weight, and then of the bias
  std::vector<Scratch> dgates;              // by channel, for each block
  for (const Term& grad : grads) {
    if (grad.x) advise_huge_pages(grad.x);
    shapes.emplace_back(grad.weight ? outputs : 0, terms[shapes.size()].x.shape[3]);
    dgates.push_back(Scratch::zeros(grad.by_channel ? blocks.count : 0, shapes.back().second));
  }
  shapes.emplace_back(1, outputs);
  Scratch dbias = Scratch::zeros(1, outputs);

  for_shared_weights(terms, blocks, [&](i64 item, i64 first, i64 count) {
    std::vector<PackedMatrix> matrices;
    for (std::size_t i = 0; i < terms.size(); ++i)
      matrices.push_back(grads[i].x ? PackedMatrix(matrix_of(terms[i].weight, item), in_bfloat16)
                                    : PackedMatrix());
    const auto run = [&](Sums& sums, i64 begin, i64 end) {
      const Scratch spare(blocks.largest, outputs), result(blocks.largest, inputs),
          by_pixel(1, kPixels);
      Operand x(blocks.largest, inputs);
      Lookahead ahead;
      blocks.visit(first + begin, first + end, [&](i64 b, Range pixels) {
        blocks.look_past(ahead, b, pixels,
                         {&terms.front().x, &terms.back().x, &dy, &grads.front().x},
                         gemm_turns(outputs, kPixels, inputs));
        const Tile g = borrow(dy[b], pixels, {0, outputs}, spare), dx = result;
        sums.back().add_rows(g, pixels.count);
        for (std::size_t i = 0; i < terms.size(); ++i) {
          const Term& grad = grads[i];
          const Range channels = all_columns(terms[i].x);
          x.read(terms[i], i ? &terms[i - 1] : nullptr, b, pixels);
          if (grad.weight) sums[i].add_products(g, x.gated, pixels.count, &ahead);
          if (!grad.x) continue;
          gemm(dx, g, matrices[i], pixels.count, outputs, channels.count, {}, &ahead);
          const auto product = [dx, raw = x.raw](i64 p, i64 c) {
            return load(dx[p] + c) * load(raw[p] + c);
          };
          for (i64 c = 0; grad.by_channel && c < channels.count; c += kLanes) {
            Vec total{};
            for (i64 p = 0; p < pixels.count; ++p) total += product(p, c);
            store(dgates[i][b * blocks.per_item + pixels.first / kPixels] + c, total);
          }
          if (grad.by_pixel) {
            for_row_sums(pixels.count, channels.count, product,
                         [&](i64 p, Vec total) { store(by_pixel.data + p, total); });
            write(grad.by_pixel[b], {0, 1}, pixels, by_pixel);
          }
          const bool again = i > 0 && is_same(grads[i - 1].x, grad.x);
          write(grad.x[b], pixels, channels, x.apply_gate(dx, dx), again ? Write::add : Write::set);
        }
      });
    };
    const Sums totals =
        parallel_sums(count, grain_for(2 * blocks.largest * (outputs + 8) * padded(inputs)), shapes,
                      run, in_bfloat16);
    for (std::size_t i = 0; i < terms.size(); ++i)
      write_all(matrix_of(grads[i].weight, item), totals[i]);
    dbias += totals.back();
  });

  for (std::size_t i = 0; i < terms.size(); ++i) {
    write_all(grads[i].bias, dbias);
    for (i64 b = 0; grads[i].by_channel && b < dy.shape[0]; ++b) {
      const Tile parts = dgates[i].from(b * blocks.per_item);
      add_up_rows(parts, blocks.per_item, shapes[i].second);
      write_all(grads[i].by_channel[b], parts);
    }
  }
}

void matmul(const View& out, const View& x, const View& weight, bool add) {
  pointwise(out, {{x, transposed(weight), {}, {}, {}}}, add ? out : View{}, false, false);
}

void outer_sum(const View& out, const View& x, const View& y) {
  pointwise_backward({{{}, out, {}, {}, {}}}, {{y, {}, {}, {}, {}}}, x, false);
}

}  // namespace scanfuse
