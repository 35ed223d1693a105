// The scan's forward pass; scan.h says how the work is divided.
#include "cpu/scan/scan.h"

namespace scanfuse {
namespace {

constexpr int kStateBlock = kRegisters == 32 ? 8 : 4;

class Forward : ScanWorker {
 public:
  Forward(const ScanPlan& plan, const View& out, const View& last)
      : ScanWorker(plan), out(out), last(last), state(plan.states, plan.channels) {}

  void run(i64 job, i64 pass, i64 part) {
    start(job, pass, part);
    read_state(plan.in.initial, state);
    for (i64 chunk = 0; chunk < plan.chunks; ++chunk) {
      if (plan.saved && chunk > 0) {
        const Tile saved = plan.saved_state(b, k, chunk).from(0, own.first);
        for_vectors(plan.states, own.count,
                    [&](i64 n, i64 c) { store(saved[n] + c, load(state[n] + c)); });
      }
      const Rows rows = read_chunk(chunk);
      for (i64 c = own.first; c < own.end(); c += kStrip)
        run_strip(chunk, rows, block(c, kStrip, own.end()));
    }
    write_state(last, state);
  }

 private:
  void run_strip(i64 chunk, Rows rows, Range strip) {
    read_strip(rows, strip);
    look_ahead(rows, strip, chunk + 1, {&out},
               rows.count * ceil_div(strip.count, kLanes) * ceil_div(plan.states, kStateBlock));
    const Tile u = this->u, delta = this->delta, y = this->y, z = this->z;
    const float* D = parameter(ScanParameters::D, strip.first).data;
    const bool with_softplus = plan.softplus;
    for_vectors(rows.count, strip.count, [&](i64 t, i64 c) {
      const Vec step = with_softplus ? softplus(load(delta[t] + c)) : load(delta[t] + c),
                input = load(u[t] + c);
      store(delta[t] + c, step);
      store(y[t] + c, load(D + c) * input);
      store(u[t] + c, step * input);
    });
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
  Scratch state;
};

}  // namespace

void scan_forward(const ScanTensors& inputs, const Walk& walk, bool softplus, const View& y,
                  const View& last, const View& saved) {
  advise_huge_pages(y);
  advise_huge_pages(saved);
  const ScanPlan plan(inputs, walk, softplus, saved);
  parallel_for(plan.jobs * plan.parts, plan.parts > 1 ? 1 : plan.grain(1), [&](i64 begin, i64 end) {
    Forward worker(plan, y, last);
    for (i64 task = begin; task < end; ++task)
      for (i64 pass = 0; pass < plan.passes; ++pass)
        worker.run(task / plan.parts, pass, task % plan.parts);
  });
}

}  // namespace scanfuse
