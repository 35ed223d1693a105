#include "cpu/core/sums.h"

namespace scanfuse {
namespace {

constexpr i64 kRecent = 2048, kFew = 32;  // terms

}  // namespace

void LongSum::count(i64 terms) {
  if ((terms_ += terms) < kRecent) return;
  if (!earlier_.data) earlier_ = zeros(rows_, columns_);
  earlier_ += *this;
  clear();
  terms_ = 0;
}

void LongSum::add_rows(Tile tile, i64 terms) {
  scanfuse::add_rows(data, tile, terms, columns_);
  count(terms);
}

void LongSum::add_products(Tile left, Tile right, i64 terms, Lookahead* ahead) {
  if (terms >= kFew) return multiply(left, right, terms, ahead);
  if (!waiting_left_.data)
    waiting_left_ = Scratch(3 * kFew, rows_), waiting_right_ = Scratch(3 * kFew, columns_);
  copy_tile(waiting_left_.from(waiting_), left, terms, rows_);
  copy_tile(waiting_right_.from(waiting_), right, terms, columns_);
  if ((waiting_ += terms) >= 2 * kFew)
    multiply(waiting_left_, waiting_right_, std::exchange(waiting_, 0), nullptr);
}

void LongSum::multiply(Tile left, Tile right, i64 terms, Lookahead* ahead) {
  if (!in_bfloat16_) {
    gemm(*this, Left::transposed(left), right, rows_, terms, columns_, *this, ahead);
    return count(terms);
  }
  if (!left_pairs_.data)
    left_pairs_ = Scratch(kPixels / 2, rows_), right_pairs_ = Scratch(kPixels / 2, columns_);
  Left pairs = Left::transposed(left_pairs_);
  pairs.paired = true;
  for (i64 first = 0; first < terms; first += kPixels) {
    const i64 some = std::min(kPixels, terms - first);
    pair_rows(left_pairs_, left.from(first), some, rows_);
    pair_rows(right_pairs_, right.from(first), some, columns_);
    gemm(*this, pairs, {right_pairs_, kPanel, true}, rows_, some, columns_, *this, ahead);
  }
  count(terms);
}

LongSum& LongSum::finish() {
  if (waiting_ > 0) multiply(waiting_left_, waiting_right_, std::exchange(waiting_, 0), nullptr);
  if (earlier_.data) *this += std::exchange(earlier_, {});
  return *this;
}

Sums parallel_sums(i64 count, i64 grain, const std::vector<std::pair<i64, i64>>& shapes,
                   const std::function<void(Sums&, i64, i64)>& body, bool in_bfloat16) {
  const Slots slots(count, grain);
  std::vector<Sums> all(slots.count);
  slots.share_out([&](i64 slot, i64 begin, i64 end) {
    for (const auto& [rows, columns] : shapes) all[slot].emplace_back(rows, columns, in_bfloat16);
    body(all[slot], begin, end);
    for (LongSum& sum : all[slot]) sum.finish();
  });
  for (i64 slot = 1; slot < slots.count; ++slot) add(all[0], all[slot]);
  return std::move(all[0]);
}

}  // namespace scanfuse
