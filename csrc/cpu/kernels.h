// The kernels that Python calls. scanfuse.backends.signatures describes each; the ops have
// checked the arguments.
#pragma once

#include "../common/scan.h"

namespace scanfuse {

void copy(const View& out, const View& x);
void matmul(const View& out, const View& x, const View& weight, bool add);
void outer_sum(const View& out, const View& x, const View& y);

constexpr i64 kScanChunk = 64;     // steps between the states that the forward pass keeps
constexpr i64 kScanRowAlign = 16;  // their channels are padded alike on every instruction set
void scan_forward(const ScanTensors& inputs, const Walk& walk, bool softplus, const View& y, const View& last,
                  const View& saved);
void scan_backward(const ScanTensors& inputs, const Walk& walk, bool softplus, const View& saved, const View& dy,
                   const View& dlast, const ScanTensors& grads);

}  // namespace scanfuse
