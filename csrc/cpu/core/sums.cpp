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
  if (terms >= kFew) {
    gemm(*this, Left::transposed(left), right, rows_, terms, columns_, *this, ahead);
    return count(terms);
  }
  if (!waiting_left_.data)
    waiting_left_ = Scratch(3 * kFew, rows_), waiting_right_ = Scratch(3 * kFew, columns_);
  copy_tile(waiting_left_.from(waiting_), left, terms, rows_);
  copy_tile(waiting_right_.from(waiting_), right, terms, columns_);
  if ((waiting_ += terms) >= 2 * kFew) add_waiting();
}

void LongSum::add_waiting() {
  if (waiting_ == 0) return;
  gemm(*this, Left::transposed(waiting_left_), waiting_right_, rows_, waiting_, columns_, *this);
  count(std::exchange(waiting_, 0));
}

LongSum& LongSum::finish() {
  add_waiting();
  if (earlier_.data) *this += std::exchange(earlier_, {});
  return *this;
}

Sums parallel_sums(i64 count, i64 grain, const std::vector<std::pair<i64, i64>>& shapes,
                   const std::function<void(Sums&, i64, i64)>& body) {
  const Slots slots(count, grain);
  std::vector<Sums> all(slots.slots);
  slots.run([&](i64 slot, i64 begin, i64 end) {
    for (const auto& [rows, columns] : shapes) all[slot].emplace_back(rows, columns);
    body(all[slot], begin, end);
    for (LongSum& sum : all[slot]) sum.finish();
  });
  for (i64 slot = 1; slot < slots.slots; ++slot) add(all[0], all[slot]);
  return std::move(all[0]);
}

}  // namespace scanfuse
