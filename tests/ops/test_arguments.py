"""Wrong arguments raise, through the public functions and through torch.ops alike."""

import pytest
import torch

import scanfuse as sf
from scanfuse.measure import check, samples
from tests.ops.recording import registered_calls

PUBLIC = ["selective_scan_2d", "selective_scan", "fourier_unit", "fft_conv_block", "gated_ffn"]
SPOILERS = {
    "an axis more": (ValueError, lambda t: t[None].expand(2, *t.shape)),
    "integers": (TypeError, torch.Tensor.long),
    "a list": (TypeError, torch.Tensor.tolist),
}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("spoiler", SPOILERS)
@pytest.mark.parametrize("op", PUBLIC)
def test_the_error_names_the_argument(op, spoiler, backend):
    call, (error, spoil) = samples.CALLS[op](), SPOILERS[spoiler]
    for name, tensor in call.tensors.items():
        said = {"scale": "norm's weight", "shift": "norm's bias"}.get(name, name)
        with sf.use_backend(backend), pytest.raises(error, match=f"^{said} must .*, got "):
            call.run(call.tensors | {name: spoil(tensor)})


@pytest.mark.parametrize("op", PUBLIC)
def test_tensors_on_two_devices(op):
    call = samples.CALLS[op]()
    name = list(call.tensors)[1]
    with pytest.raises(ValueError, match=f"{name} must be on cpu, like the input, got meta"):
        call.run(call.tensors | {name: call.tensors[name].to("meta")})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"heads": 3}, "heads must divide the 4 channels"),
        ({"fold": 0}, "fold must be at least 1"),
        ({"centroids": 4}, "centroids must be a pair"),
        ({"assignment": "fuzzy"}, "assignment must be one of"),
        ({"key": torch.ones(4, 4)}, r"key must be a \(weight, bias\) pair"),
        ({"value": (torch.ones(4, 5), None)}, "value's weight must have shape"),
        ({"anchors": torch.rand(3, 2)}, r"anchors must have shape \(4, 2\)"),
        ({"backend": "gpu"}, "backend must be one of"),
    ],
)
def test_cluster_settings(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sf.cluster_aggregate(torch.ones(1, 4, 3, 3), 1.0, 0.0, **settings)


def _spoiled(argument):
    if isinstance(argument, torch.Tensor):
        yield argument.to(torch.int16)
        yield argument[None, None, None]
        for axis, size in enumerate(argument.shape):
            yield from (argument.narrow(axis, 0, count).clone() for count in {0, max(0, size - 1)})
    elif type(argument) is int:
        yield from (0, -1, argument + 1)


@pytest.mark.parametrize("op", samples.CALLS)
def test_registered_ops_check_for_themselves(op):
    """A change that leaves the call valid must run. Under AddressSanitizer this also shows that
    no kernel then reads past an argument."""
    refused = 0
    for overload, arguments in registered_calls(lambda: check.results(samples.CALLS[op]())):
        for i, argument in enumerate(arguments):
            for wrong in _spoiled(argument):
                try:
                    overload(*arguments[:i], wrong, *arguments[i + 1 :])
                except (ValueError, TypeError) as error:
                    assert " must " in str(error)
                    refused += 1
    assert refused > 10


@pytest.mark.parametrize("op", ["pointwise", "conv3x3", "norm_gate"])
def test_a_backward_op_needs_its_incoming_gradient(op):
    overload, arguments = registered_calls(lambda: check.results(samples.CALLS[op]()))[-1]
    arguments[[a.name for a in overload._schema.arguments].index("dy")] = None
    with pytest.raises(TypeError, match="dy must be a tensor"):
        overload(*arguments)
