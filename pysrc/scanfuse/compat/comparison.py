"""Finds the rewrites that change nothing that a module computes, by trying them on a copy."""

import contextlib
import copy
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from scanfuse.compat.rewrites import Rewrite, candidates
from scanfuse.dispatch.torch_private import hook_tables, tree_leaves
from scanfuse.nn.watching import watch

TOLERANCE = 5e-4
NOISE_MARGIN = 4  # for a gradient that is zero but for rounding, as of a bias before a batch norm
_ADVICE = "It still runs on the 1D scan; for the 2D one, call scanfuse.selective_scan_2d in it"
_OTHER_FORM = (
    math.inf,
    "Neither its forward nor its forward_core has the form of MambaIR's or VMamba's. If you have "
    f"replaced or wrapped a child, call fuse before that. {_ADVICE}.",
)


class Trial(NamedTuple):
    batch: int
    height: int
    width: int
    training: bool
    gradients: bool


# The third and fourth show windows of up to 64, whether they are padded or used only where they
# fit. The thin ones show padded windows and strips of up to 256.
TRIALS = (
    Trial(2, 5, 9, training=True, gradients=True),
    Trial(1, 18, 23, training=False, gradients=True),
    Trial(1, 67, 70, training=True, gradients=False),
    Trial(1, 64, 128, training=False, gradients=False),
    Trial(1, 5, 270, training=False, gradients=False),
    Trial(1, 270, 5, training=False, gradients=False),
)


class NotFusable(Exception):
    """Its message is the sentence for the report."""


@contextlib.contextmanager
def _isolated(device: torch.device) -> Iterator[None]:
    """From the caller's global hooks, random numbers and modes."""
    with contextlib.ExitStack() as stack:
        for table in hook_tables(None):
            stack.callback(table.update, table.copy())
            table.clear()
        with (
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            torch.inference_mode(False),
            torch.autocast(device.type, enabled=False),
            torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        ):
            yield


def _seed(device: torch.device) -> None:
    """Only the generators that `_isolated` puts back."""
    torch.default_generator.manual_seed(0)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(0)


def _tensor_attributes(module: nn.Module) -> list[Tensor]:
    return [value for value in vars(module).values() if isinstance(value, Tensor)]


@torch.no_grad()
def _randomised(layer: nn.Module) -> nn.Module:
    """A copy without hooks, in which every tensor matters. At initial values the recurrence does
    not, nor does a mask of ones."""
    copies: dict[int, Any] = {}
    for module in layer.modules():
        copies |= {id(table): type(table)() for table in hook_tables(module)}
        # A pruned weight is no leaf, which deepcopy refuses.
        copies |= {id(t): t.detach().clone() for t in _tensor_attributes(module)}
    twin = copy.deepcopy(layer, copies).float()
    for name, parameter in twin.named_parameters():
        parameter.requires_grad_()
        if name in ("A_logs", "dt_projs_bias"):
            parameter.uniform_(-2, 1)
        elif parameter.ndim < 2:
            parameter.uniform_(0.5, 1.5)
        else:
            inputs = parameter.shape[-1] if parameter.ndim == 3 else math.prod(parameter.shape[1:])
            parameter.normal_(0, inputs**-0.5)
    for tensor in (*twin.buffers(recurse=False), *_tensor_attributes(twin)):
        if tensor.dtype == torch.bool:
            tensor.bernoulli_()
        elif tensor.is_floating_point():
            tensor.uniform_(0.2, 0.8)
    return twin


def _input_shape(layer: Any, trial: Trial) -> tuple[int, ...]:
    channels = layer.d_model if hasattr(layer, "d_model") else layer.in_proj.weight.shape[1]
    if getattr(layer, "channel_first", False):
        return trial.batch, channels, trial.height, trial.width
    return trial.batch, trial.height, trial.width, channels


@contextlib.contextmanager
def _with_method(layer: nn.Module, name: str, method: Callable[..., Any]) -> Iterator[None]:
    before = {name: vars(layer)[name]} if name in vars(layer) else {}
    vars(layer)[name] = method
    try:
        yield
    finally:
        del vars(layer)[name]
        vars(layer).update(before)


class Behaviour(NamedTuple):
    results: dict[str, Tensor]  # the output and each gradient, by what a sentence calls them
    core: dict[str, Tensor]  # what forward_core returned
    in_core: set[str]  # the children that it called
    stored: set[str]  # the attributes that the module put a tensor in


def _behaviour(layer: Any, trial: Trial, nudge: float = 1.0) -> Behaviour:
    found, own_core = Behaviour({}, {}, set(), set()), getattr(layer, "forward_core", None)

    def core(*arguments: Any, **keywords: Any) -> Any:
        with watch(layer, lambda name, _: found.in_core.add(name.split(".")[0]), lambda *_: None):
            result = own_core(*arguments, **keywords)  # type: ignore[misc]
        for part in tree_leaves(result):
            if isinstance(part, Tensor):
                found.core[f"forward_core's result {len(found.core)}"] = part.detach().clone()
        return result

    _seed(device := layer.A_logs.device)
    x = nudge * torch.randn(_input_shape(layer, trial), dtype=torch.float32, device=device)
    before = dict(vars(layer))
    spy = _with_method(layer, "forward_core", core) if own_core else contextlib.nullcontext()
    with spy, torch.set_grad_enabled(trial.gradients):
        y = layer.train(trial.training)(x.requires_grad_(trial.gradients))
    found.results["output"] = y.detach()
    for name, value in vars(layer).items():
        if isinstance(value, Tensor) and value is not before.get(name):
            found.stored.add(name)
    if trial.gradients:
        leaves, incoming = {"the input": x, **dict(layer.named_parameters())}, y.new_empty(y.shape)
        grads = torch.autograd.grad(y, [*leaves.values()], incoming.normal_(), allow_unused=True)
        for (name, leaf), grad in zip(leaves.items(), grads, strict=True):
            found.results[f"gradient of {name}"] = torch.zeros_like(leaf) if grad is None else grad
    return found


def _own_behaviour(layer: nn.Module, trial: Trial) -> Behaviour:
    """The module's code is anyone's, and may raise anything."""
    try:
        return _behaviour(layer, trial)
    except (ImportError, NameError) as error:
        raise NotFusable(
            f"It lacks something that it needs ({error}). Call scanfuse.compat.install() before "
            "the model is imported."
        ) from error
    except Exception as error:
        raise NotFusable(
            f"It does not run on a {trial.height}×{trial.width} map, and fuse is for modules that "
            f"take one of any size, as (batch, H, W, channels). {_ADVICE}, with `orders` for "
            "windows."
        ) from error


def _rounding(layer: nn.Module, trial: Trial, own: Behaviour) -> dict[str, Tensor]:
    """How far each of the module's own gradients moves when its input moves in the last bits."""
    again = _behaviour(layer, trial, 1 + 2**-21).results if trial.gradients else {}
    return {k: (t - own.results[k]).norm() for k, t in again.items() if k != "output"}


def _worst(
    layer: nn.Module, rewrite: Rewrite, trial: Trial, own: Behaviour, rounding: dict[str, Tensor]
) -> tuple[float, str]:
    """The largest relative error of any one result, and a sentence on it."""
    try:
        with _with_method(layer, rewrite.name, functools.partial(rewrite.method, layer)):
            found = _behaviour(layer, trial)
    except Exception:
        return _OTHER_FORM
    values = found.results | found.core
    expected = own.results | (own.core if rewrite.name == "forward_core" else {})
    if {k: t.shape for k, t in values.items()} != {k: t.shape for k, t in expected.items()}:
        return _OTHER_FORM
    named = []
    for name, tensor in expected.items():
        distance = (values[name] - tensor).norm()
        is_noise = distance <= NOISE_MARGIN * rounding.get(name, 0)
        named.append((0 if is_noise else float((distance / tensor.norm()).nan_to_num(1, 1)), name))
    error, name = named[0] if named[0][0] > TOLERANCE else max(named)  # the output, if it is wrong
    if error <= TOLERANCE and (lost := own.stored - found.stored):
        return 1.0, (
            f"It keeps a tensor in `{min(lost)}` as it runs, which the fused form would not. Take "
            "that line out, or use scanfuse.nn.SS2D, whose `inspect` gives the scan's inner values."
        )
    return error, (
        f"On a {trial.height}×{trial.width} map its {name} differs from the four-direction scan's "
        f"by {error:.1%}, so it computes something else. {_ADVICE}, with `orders` for another path."
    )


def _check_form(layer: Any) -> None:
    _, *others = inspect.signature(layer.forward).parameters.values()
    needed = [p.name for p in others if p.default is p.empty and "VAR" not in p.kind.name]
    if needed:
        raise NotFusable(
            f"Its forward needs `{needed[0]}` besides the map, so it cannot be tried. {_ADVICE}."
        )
    if not isinstance(bias := getattr(layer, "dt_projs_bias", None), Tensor):
        raise NotFusable(f"It has no `dt_projs_bias`, unlike MambaIR's and VMamba's. {_ADVICE}.")
    if bias.ndim == 2 and len(bias) != 4:
        raise NotFusable(
            f"Its number of directions is {len(bias)}, not 4. {_ADVICE}, with those as `orders`."
        )
    if bias.is_meta:
        raise NotFusable("It is on the meta device. Move it to a real one, and call fuse again.")


def faithful_rewrites(layer: Any) -> list[Rewrite]:
    """At most one for each method, forward_core's first. Raises NotFusable if there is none."""
    _check_form(layer)
    with _isolated(layer.A_logs.device):
        _seed(layer.A_logs.device)
        try:
            twin = _randomised(layer)
        except Exception as error:
            raise NotFusable(
                "It cannot be copied for the comparison. Call fuse before you shard it, wrap it "
                "or give it an attribute that copy.deepcopy refuses."
            ) from error
        left: list[Rewrite] = []
        for trial in TRIALS:
            own = _own_behaviour(twin, trial)
            left = left or list(candidates(layer, own.in_core if own.core else None))
            rounding = _rounding(twin, trial, own)
            errors = [_worst(twin, rewrite, trial, own, rounding) for rewrite in left]
            left = [r for r, (error, _) in zip(left, errors, strict=True) if error <= TOLERANCE]
            if not left:
                raise NotFusable(min(errors, default=_OTHER_FORM)[1])
    return list({rewrite.name: rewrite for rewrite in left}.values())
