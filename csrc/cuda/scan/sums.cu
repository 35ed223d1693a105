// Adds up the parts of the scan's gradients in a fixed order, and deals the columns to their
// tensors.
//
// A thread keeps to one column, and has several loads in flight: of many rows where there are
// plenty, and else of several parts.
#include "cuda/scan/chunks.cuh"

namespace scanfuse {
namespace {

constexpr int kThreads = 256, kManyRows = 16, kMostTargets = 6;
constexpr i64 kPlenty = 1 << 16;  // sums

struct Targets {
  View views[kMostTargets];
  int firsts[kMostTargets], count;
};

template <int Rows>
SF_DEVICE void add_up(const View& parts, char* from, unsigned from_stride, DType type, char* to,
                      i64 to_stride) {
  float sums[Rows] = {};
  _Pragma("unroll (Rows == 1 ? 8 : 1)") for (int part = 0; part < int(parts.shape[0]);
                                             ++part, from += parts.stride[0] * sizeof(float)) {
    SF_UNROLL
    for (int r = 0; r < Rows; ++r)
      sums[r] += __ldg(reinterpret_cast<float*>(moved_by(from, r, from_stride)));
  }
  with_type(type, [&](auto typed) {
    SF_UNROLL
    for (int r = 0; r < Rows; ++r, to += to_stride)
      *reinterpret_cast<decltype(typed)*>(to) = sums[r];
  });
}

// The block's threads are `height` rows of `width` columns, and each takes `each` rows.
__global__ void __launch_bounds__(kThreads)
    scan_add_up_kernel(SF_PARAMETER View parts, SF_PARAMETER Targets targets, unsigned width,
                       unsigned height, unsigned each, unsigned bands) {
  const unsigned plane = blockIdx.x / bands, inner = unsigned(parts.shape[2]);
  const unsigned i = plane / inner, j = plane % inner;
  const unsigned first = blockIdx.x % bands * height * each + threadIdx.x / width;
  if (threadIdx.x / width >= height) return;
  for (int column = threadIdx.x % width; column < parts.shape[4]; column += width) {
    int which = 0;
    while (which + 1 < targets.count && targets.firsts[which + 1] <= column) ++which;
    const View& target = targets.views[which];
    const int own = column - targets.firsts[which];
    if (own < 0 || own >= target.shape[3]) continue;

    const unsigned from_stride = unsigned(parts.stride[3]) * height * sizeof(float);
    const i64 size = size_of(target.type), to_stride = target.stride[2] * height * size;
    char* from = reinterpret_cast<char*>(&element(parts, 0, i, j, first, column));
    char* to = target.data + offset_of(target, i, j, first, own) * size;
    if (each == kManyRows && first + (kManyRows - 1) * height < parts.shape[3]) {
      add_up<kManyRows>(parts, from, from_stride, target.type, to, to_stride);
    } else {
      SF_KEEP_ROLLED
      for (unsigned r = 0; r < each && first + r * height < parts.shape[3]; ++r)
        add_up<1>(parts, from + i64(r) * from_stride, 0, target.type, to + r * to_stride, 0);
    }
  }
}

}  // namespace

void scan_add_up(Stream stream, const View& parts, const Columns& targets) {
  if (targets.empty() || targets.size() > kMostTargets)
    throw std::length_error("scan_add_up takes one to six targets");
  Targets packed{};
  for (const auto& [first, view] : targets)
    packed.views[packed.count] = view, packed.firsts[packed.count++] = first;
  const i64 planes = parts.shape[1] * parts.shape[2], rows = parts.shape[3];
  const i64 each = planes * rows * parts.shape[4] >= kPlenty && rows >= kManyRows ? kManyRows : 1;
  const i64 width = std::min<i64>(parts.shape[4], kThreads);
  const i64 height = std::min(kThreads / width, rows / each), bands = ceil_div(rows, height * each);
  launch(stream, scan_add_up_kernel, {planes * bands, int(round_up(width * height, kLanes))}, parts,
         packed, unsigned(width), unsigned(height), unsigned(each), unsigned(bands));
}

}  // namespace scanfuse
