import copy

import pytest
import torch

import scanfuse as sf
from scanfuse.nn.watching import watch
from scanfuse.runtime import memory
from tests.support import assert_close, tiny_c2ssm, tiny_mambasr


@pytest.mark.parametrize(
    ("settings", "count"),
    [({}, 2_842_363), ({"mixer": None}, 2_326_471), ({"modulator": False}, 2_661_287)],
)
def test_c2ssm_has_the_papers_parameters(settings, count):
    assert sum(p.numel() for p in sf.models.C2SSM(**settings).parameters()) == count


@pytest.mark.parametrize("size", [(1, 1), (3, 5), (23, 41)], ids=str)
@pytest.mark.parametrize(
    "settings",
    [{}, {"mixer": "ss2d"}, {"assignment": "soft", "anchors": "sampled", "centroids": (2, 3)}],
    ids=str,
)
def test_c2ssm_at_any_size(size, settings):
    model, x = tiny_c2ssm(**settings).eval(), torch.rand(2, 3, *size)
    assert_close(model(x), model.double()(x.double()))


@pytest.mark.parametrize(
    ("sides", "request_", "size"),
    [
        ((37, 53), {"scale": 2.5}, (93, 133)),
        ((1, 1), {"scale": 30}, (30, 30)),
        ((3, 5), {"scale": 1}, (3, 5)),
        ((3, 5), {"scale": (2, 3.3)}, (6, 17)),
        ((6, 4), {"size": (7, 19)}, (7, 19)),
    ],
)
def test_mambasr_gives_the_size_asked_for(sides, request_, size):
    model, x = tiny_mambasr(), torch.rand(2, 3, *sides)
    result = model(x, **request_)
    assert result.shape == (2, 3, *size)
    assert_close(result, model.double()(x.double(), **request_))


@pytest.mark.parametrize(
    "request_",
    [{}, {"scale": 2, "size": (4, 4)}, {"scale": 0}, {"scale": float("nan")}, {"size": (0, 3)}],
    ids=str,
)
def test_mambasr_refuses_a_wrong_request(request_):
    with pytest.raises(ValueError, match=r"scale|sides"):
        tiny_mambasr()(torch.rand(1, 3, 4, 4), **request_)


def test_queries_for_every_pixel_give_the_image():
    model, x, sizes = tiny_mambasr(), torch.rand(2, 3, 4, 5), torch.tensor([[9, 12], [6, 18]])
    queries = torch.stack(
        [torch.cartesian_prod(*map(torch.arange, size)) for size in sizes.tolist()]
    )
    found = model(x, size=sizes, queries=queries)
    for i, size in enumerate(sizes.tolist()):
        assert_close(found[i], model(x[i : i + 1], size=size)[0].flatten(1))
    with pytest.raises(ValueError, match="queries must be"):
        model(x, size=sizes, queries=queries + 1)


@pytest.mark.parametrize("name", ["c2ssm", "mambasr"])
def test_training_follows_the_references_loss_curve(name):
    first, target = (
        (tiny_c2ssm(), torch.rand(2, 3, 32, 40))
        if name == "c2ssm"
        else (tiny_mambasr(), torch.rand(2, 3, 30))
    )
    x = target / 2 if name == "c2ssm" else torch.rand(2, 3, 6, 7)
    keywords = {} if name == "c2ssm" else {"scale": 3, "queries": torch.randint(18, (2, 30, 2))}
    curves = []
    for backend in ("cpu", "reference"):
        model = copy.deepcopy(first)
        optimiser, losses = torch.optim.AdamW(model.parameters(), 1e-3), []
        for _ in range(15):
            with sf.use_backend(backend):
                losses.append((model(x, **keywords) - target).square().mean())
            optimiser.zero_grad()
            losses[-1].backward()
            optimiser.step()
        curves.append(torch.stack(losses).detach())
    assert curves[0][-1] < 0.9 * curves[0][0]
    torch.testing.assert_close(*curves, rtol=2e-3, atol=0)


@torch.no_grad()
def test_memory_levels_off_over_hundreds_of_sizes():
    models, used, cpu = (tiny_c2ssm(), tiny_mambasr()), [], torch.device("cpu")
    for i in range(400):
        x = torch.rand(1, 3, 8 + i % 20, 8 + i // 20)
        models[0](x), models[1](x, scale=1.5)
        if i in (99, 399):
            memory.release_freed()
            used.append(memory.in_use(cpu))
    assert used[1] - used[0] < 40 << 20


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("make", [tiny_mambasr, tiny_c2ssm])
def test_the_residual_stream_is_half_under_autocast(make, dtype):
    model, seen = make(), {}
    keywords = {"scale": 2} if make is tiny_mambasr else {}
    with watch(model, lambda *_: None, seen.__setitem__), torch.autocast("cpu", dtype):
        assert model(torch.rand(1, 3, 16, 16), **keywords).dtype == torch.float32
    assert len(seen) > 10 and {y.dtype for y in seen.values()} == {dtype}


@pytest.mark.parametrize("train", [False, True])
def test_no_step_waits_for_a_gpu(train):
    x, queries = torch.empty(2, 3, 20, 27), torch.zeros(2, 9, 2, dtype=torch.int64)
    calls = [
        (tiny_c2ssm(), {}),
        (tiny_c2ssm(assignment="soft", anchors="sampled"), {}),
        (tiny_mambasr(), {"scale": 2}),
        (tiny_mambasr(), {"scale": 2, "queries": queries}),
        (tiny_mambasr(), {"size": torch.tensor([[30, 40], [50, 60]]), "queries": queries}),
    ]
    for model, keywords in calls:
        counted = sf.profile(model.train(train), x, dry_run=True, train=train, **keywords)
        assert (counted.host_syncs, counted.unfused) == (0, {})
