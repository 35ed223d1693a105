import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import scanfuse as sf
from tests.ops.recording import registered_calls
from tests.support import assert_close


class LikeMambaIR(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        own = sf.nn.SS2D(8, d_state=4)
        for name, part in (*own.named_children(), *own.named_parameters(recurse=False)):
            setattr(self, name, part)
        self.d_model, self.dropout = 8, nn.Dropout(dropout) if dropout else None

    def orders(self, height, width):
        return sf.reference.scan.four_directions(height, width, "cpu")

    def projections(self):
        return self.x_proj_weight, self.dt_projs_weight

    def recur(self, u, delta, A, B, C, D, bias):
        return sf.selective_scan(u, delta, A, B, C, D, None, bias, True)

    def directions(self, x):
        results = []
        for k, order in enumerate(self.orders(*x.shape[2:])):
            u, (x_proj, dt_proj) = x.flatten(2)[..., order], self.projections()
            r, B, C = (x_proj[k] @ u).split([1, 4, 4], 1)
            A, D = -self.A_logs.chunk(4)[k].exp(), self.Ds.chunk(4)[k]
            results.append(
                self.recur(u, dt_proj[k] @ r, A, B, C, D, self.dt_projs_bias[k])[
                    ..., order.argsort()
                ]
            )
        return results

    def forward_core(self, x):
        return self.directions(x)

    def merge(self, parts):
        return sum(parts)

    def gate(self, z):
        return F.silu(z)

    def forward(self, x, **keywords):
        u, z = self.in_proj(x).chunk(2, -1)
        y = self.merge(self.forward_core(F.silu(self.conv2d(u.movedim(-1, 1)))))
        y = self.out_proj(self.out_norm(y.mT.reshape(z.shape)) * self.gate(z))
        return y if self.dropout is None else self.dropout(y)


class OtherGate(LikeMambaIR):
    def gate(self, z):
        return z.tanh()


class LikeVMamba(LikeMambaIR):
    def __init__(self):
        super().__init__()
        self.x_proj, self.dt_projs = nn.Linear(16, 36, False), nn.Linear(1, 64, False)
        del self.x_proj_weight, self.dt_projs_weight
        self.forward_core = functools.partial(self.core)

    def projections(self):
        return self.x_proj.weight.view(4, 9, 16), self.dt_projs.weight.view(4, 16, 1)

    def core(self, x):
        return self.out_norm(sum(self.directions(x)).mT.unflatten(1, x.shape[2:]))

    def forward(self, x):
        return self.out_proj(
            self.forward_core(self.conv2d(self.in_proj(x)[..., :16].movedim(-1, 1)))
        )


class OtherOrders(LikeMambaIR):
    def orders(self, height, width):
        return sf.orders.snake(height, width)


class LargeWindows(LikeMambaIR):
    def orders(self, height, width):
        return sf.orders.windowed(height, width, 16)


class NoRecurrence(LikeMambaIR):
    def recur(self, u, delta, A, B, C, D, bias):
        return D[:, None] * u


class FrozenRates(LikeMambaIR):
    def recur(self, u, delta, A, *rest):
        return super().recur(u, delta, A.detach(), *rest)


class WeightedDirections(LikeMambaIR):
    def merge(self, parts):
        return sum(parts) + 0.1 * parts[1]


class NeedsMore(LikeMambaIR):
    def forward(self, x, prompt):
        return super().forward(x) + prompt


@pytest.mark.parametrize(
    "kind", [LikeMambaIR, functools.partial(LikeMambaIR, 0.2), OtherGate, LikeVMamba]
)
def test_a_module_moves_to_the_2d_scan_and_keeps_its_parameters(kind):
    model, x = nn.Sequential(kind()).eval(), torch.randn(2, 6, 11, 8)
    before = model(x)
    state = copy.deepcopy(model.state_dict())
    parameters = list(model.parameters())
    seed = torch.get_rng_state()
    with torch.no_grad():
        assert [sf.compat.fuse(model).fused for _ in range(2)] == [["0"]] * 2
    assert torch.get_rng_state().equal(seed) and not model[0].training
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert "scanfuse::scan_2d" in [op.name() for op, _ in registered_calls(lambda: model(x))]
    twin = pickle.loads(pickle.dumps(copy.deepcopy(model)))
    assert_close(model(x), before)
    model[0].Ds.detach().zero_()
    assert_close(twin(x), before)


@pytest.mark.parametrize(
    "kind", [OtherOrders, LargeWindows, NoRecurrence, FrozenRates, WeightedDirections, NeedsMore]
)
def test_an_edited_module_is_left_alone(kind):
    model = nn.ModuleDict({"plain": LikeMambaIR(), "edited": kind()})
    report = sf.compat.fuse(model)
    assert (report.fused, list(report.left)) == (["plain"], ["edited"])
    assert ("did not run" if kind is NeedsMore else "differ") in str(report)
    assert not {"forward", "forward_core"} & set(vars(model["edited"]))
