// The 3×3 convolution of a very few pixels, where transforming the weights would take longer than
// the products do. Pixels lie on the lanes, and the weights are read as they lie.
#pragma once

#include "../common/view.h"

namespace scanfuse::direct {

// Whether it is the faster way, and the weight's layout allows it. The rest are as in kernels.h.
bool suits(const View& x, const View& weight);
void conv3x3(const View& out, const View& x, const View& weight, const View& bias,
             const View& residual, bool with_relu, bool flipped);
void conv3x3_backward(const View& dweight, const View& dbias, const View& x, const View& dy);

}  // namespace scanfuse::direct
