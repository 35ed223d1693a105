// The scan's forward pass; scan.h says how the work is divided.
//
// Each span is first scanned from zero. Then what its true first state gives is added, for as long
// as any of that is left.
#include <cmath>

#include "cpu/scan/scan.h"

namespace scanfuse {
namespace {

constexpr int kStateBlock = kLanes >= 8 || kRegisters == 32 ? 8 : 4;

constexpr float kFaded = 0x1p36f;   // a state that has shrunk by this much is below any rounding
constexpr i64 kFadingChunks = 256;  // that this takes, as published models are initialised

class Forward : ScanWorker {
 public:
  Forward(const ScanPlan& plan, const View& out, const View& last, Tile summaries)
      : ScanWorker(plan),
        out(out),
        last(last),
        summaries(summaries),
        state(plan.states, plan.channels) {}

  void run(ScanPlan::Task task, i64 pass) {
    start(task, pass);
    read_state(span == 0 ? plan.in.initial : View{}, state);
    const Range chunks = plan.chunks_of(span);
    elapsed = plan.spans > 1 ? summary(summaries, span)[plan.states] : nullptr;
    if (elapsed) std::fill_n(elapsed, padded(own.count), 0.f);
    for (i64 chunk = chunks.first; chunk < chunks.end(); ++chunk) run_chunk(chunk);
    if (elapsed) copy_tile(summary(summaries, span), state, plan.states, own.count);
    else write_state(last, state);
  }

  void add_inherited(ScanPlan::Task task, i64 pass) {
    start(task, pass);
    if (span == 0) return;
    is_driven = first_pass = false;
    const Scratch inherited(plan.states, own.count);
    copy_tile(inherited, summary(summaries, 0), plan.states, own.count);
    for (i64 earlier = 1; earlier < span; ++earlier) fold(inherited, summary(summaries, earlier));
    copy_tile(state, inherited, plan.states, own.count);
    const Range chunks = plan.chunks_of(span);
    for (i64 chunk = chunks.first; chunk < chunks.end() && !has_faded(inherited); ++chunk)
      run_chunk(chunk);
    if (span < plan.spans - 1) return;
    fold(inherited, summary(summaries, span));
    write_state(last, inherited);
  }

 private:
  // Without the softplus Δ may be negative, and the state may grow again. A NaN never fades.
  bool has_faded(Tile from) const {
    if (!plan.softplus) return false;
    Vec left{};
    for_vectors(plan.states, own.count, [&](i64 n, i64 c) {
      left += abs(load(state[n] + c)) * kFaded - abs(load(from[n] + c)) <= 0 ? Vec{} : splat(1.f);
    });
    return sum_lanes(left)[0] == 0;
  }

  void run_chunk(i64 chunk) {
    if (plan.saved && chunk > 0) {
      const Tile saved = plan.saved_state(b, k, chunk).from(0, own.first);
      for_vectors(plan.states, own.count, [&](i64 n, i64 c) {
        store(saved[n] + c, load(state[n] + c) + (is_driven ? Vec{} : load(saved[n] + c)));
      });
    }
    const Rows rows = read_chunk(chunk);
    for (i64 c = own.first; c < own.end(); c += kStrip)
      run_strip(chunk, rows, block(c, kStrip, own.end()));
  }

  void run_strip(i64 chunk, Rows rows, Range strip) {
    read_strip(rows, strip);
    look_ahead(rows, strip, chunk + 1, {&out},
               rows.count * ceil_div(strip.count, kLanes) * ceil_div(plan.states, kStateBlock));
    const Tile u = this->u, delta = this->delta, y = this->y, z = this->z;
    const float* D = parameter(ScanParameters::D, strip.first).data;
    const bool with_softplus = plan.softplus;
    if (!is_driven) this->u.clear();
    for_vectors(rows.count, strip.count, [&](i64 t, i64 c) {
      const Vec step = with_softplus ? softplus(load(delta[t] + c)) : load(delta[t] + c),
                input = load(u[t] + c);
      store(delta[t] + c, step);
      store(y[t] + c, load(D + c) * input);
      store(u[t] + c, step * input);
    });
    if (elapsed) add_rows(elapsed + (strip.first - own.first), delta, rows.count, strip.count);
    for (i64 c = 0; c < strip.count; c += kLanes)
      for_state_blocks<kStateBlock>(0, plan.states, [&](auto size, i64 n) {
        if (plan.scaled) recur<size(), true>(rows.count, strip.first, c, n);
        else recur<size(), false>(rows.count, strip.first, c, n);
      });
    if (plan.in.z)
      for_vectors(rows.count, strip.count,
                  [&](i64 t, i64 c) { store(y[t] + c, load(y[t] + c) * silu(load(z[t] + c))); });
    write(of(out), rows, strip, y, first_pass ? Write::set : Write::add);
  }

  // Adds to y what states [n, n + Size) of one vector of channels give.
  template <int Size, bool Scaled>
  __attribute__((noinline)) void recur(i64 count, i64 strip, i64 c, i64 n) {
    const auto rows_of = [&](ScanParameters::Field field) {
      return parameter(field, strip + c).from(n);
    };
    const Tile A = rows_of(ScanParameters::A), B_scale = rows_of(ScanParameters::B_scale),
               C_scale = rows_of(ScanParameters::C_scale);
    const Tile kept = state.from(n, strip + c - own.first), Bs = B.from(0, n), Cs = C.from(0, n);
    const float *deltas = delta.data + c, *xs = u.data + c;
    float* ys = y.data + c;
    Vec h[Size], rate[Size];
    SF_UNROLL
    for (int j = 0; j < Size; ++j) h[j] = load(kept[j]), rate[j] = load(A[j]);
    for (i64 t = 0; t < count; ++t) {
      ahead.request();
      const Vec step = load(deltas + t * kStrip), x = load(xs + t * kStrip);
      Vec sum = load(ys + t * kStrip);
      SF_UNROLL
      for (int j = 0; j < Size; ++j) {
        const Vec Bj = splat(Bs[t][j]), Cj = splat(Cs[t][j]);
        h[j] = scan_step(h[j], exp2(step * rate[j]), Scaled ? Bj * load(B_scale[j]) : Bj, x);
        sum += (Scaled ? Cj * load(C_scale[j]) : Cj) * h[j];
      }
      store(ys + t * kStrip, sum);
    }
    SF_UNROLL
    for (int j = 0; j < Size; ++j) store(kept[j], h[j]);
  }

  const View &out, &last;
  const Tile summaries;
  Scratch state;
  float* elapsed = nullptr;  // where ΣΔ goes
  bool is_driven = true;     // else u counts as zero
};

}  // namespace

void scan_forward(const ScanTensors& inputs, const Walk& walk, bool softplus, const View& y,
                  const View& last, const View& saved) {
  advise_huge_pages(y);
  advise_huge_pages(saved);
  const ScanPlan plan(inputs, walk, softplus, saved, [&](i64 chunks) {
    if (y.type != DType::f32) return HUGE_VAL;  // which would be rounded twice
    return 1 + (softplus ? std::min(1., double(kFadingChunks) / chunks) : 1);
  });
  const Scratch summaries = plan.new_summaries();
  const auto for_tasks = [&](auto step, Range passes) {
    const i64 grain = plan.tasks() > plan.jobs ? 1 : plan.grain(1);
    parallel_for(plan.tasks(), grain, [&](i64 begin, i64 end) {
      Forward worker(plan, y, last, summaries);
      for (i64 task = begin; task < end; ++task)
        for (i64 pass = passes.first; pass < passes.end(); ++pass)
          (worker.*step)(plan.task(task), pass);
    });
  };
  if (plan.spans == 1) return for_tasks(&Forward::run, {0, plan.passes});
  for (i64 pass = 0; pass < plan.passes; ++pass)
    for_tasks(&Forward::run, {pass, 1}), for_tasks(&Forward::add_inherited, {pass, 1});
}

}  // namespace scanfuse
