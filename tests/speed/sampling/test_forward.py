"""What a decoding step costs on a GPU: its operators, its waits for the device, and whether it can be captured."""

from collections import Counter

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from raytune_ft.speed.sampling import blocks
from raytune_ft.speed.sampling.generator import Generator
from raytune_ft.speed.sampling.options import Options
from tests.speed.sampling.models import lively, reference, related_prompts, with_lora

# Each of these reads a value or a shape that only the device knows.
WAITING_OPERATORS = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "unique_consecutive", "equal"}


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.kernels = Counter(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names[operator.overloadpacket.__name__] += 1
        self.kernels += not operator.is_view
        return operator(*args, **kwargs or {})


class Reads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function in (torch.Tensor.tolist, torch.Tensor.cpu)
        return function(*args, **kwargs or {})


def as_on_a_gpu(model):
    generator = Generator(model, [], 0)
    generator.tree.costs = blocks._GPU
    return generator


def one_step(model, rows=8):
    generator = as_on_a_gpu(model)
    for row in range(rows):
        generator.submit([7] * 20 + [10 + row % 30] * 5, Options(9, 1.0), row)
    generator.step()
    with Operators() as operators:
        generator.step()
    return operators


@pytest.mark.parametrize(("adapt", "most", "most_kernels"), [(lambda model: model, 44, 26), (with_lora, 52, 34)])
def test_a_layer_takes_fewer_operators_than_in_generate(adapt, most, most_kernels):
    models = [adapt(lively(num_hidden_layers=layers)).eval() for layers in (1, 2)]
    one, two = map(one_step, models)
    plain = []
    for model in models:
        for tokens in (1, 2):
            with Operators() as operators:
                reference(model, [[7, 8]], tokens, eos=[99])
            plain.append(operators.names.total())
    ours = two.names.total() - one.names.total()
    assert ours <= most < 0.75 * ((plain[3] - plain[2]) - (plain[1] - plain[0]))
    assert two.kernels - one.kernels <= most_kernels


def test_more_rows_take_no_more_operators():
    assert one_step(lively(), rows=64).kernels <= one_step(lively(), rows=8).kernels


@pytest.mark.parametrize("family", ["llama", "granite"])  # on our decoder, and on the model's own layers
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "top_p": 0.9}])
def test_a_step_waits_for_the_device_once_for_its_tokens(family, sampling):
    generator = as_on_a_gpu(with_lora(lively(family)))
    for prompt in [*related_prompts(), [7] * 2100]:  # the first step takes two passes
        generator.submit(prompt, Options(4, **sampling))
    for _ in range(2):
        with Operators() as operators, Reads() as reads:
            generator.step()
        assert reads.count == 1
        assert not WAITING_OPERATORS & operators.names.keys()


@pytest.mark.parametrize("family", ["llama", "granite"])
def test_one_captured_graph_serves_all_steps_as_rows_grow_end_and_join(family):
    model, prompts = with_lora(lively(family, num_hidden_layers=1)).eval(), [[token] * 3 for token in range(10, 20)]
    generator, compiler = as_on_a_gpu(model), CompileCounter()
    generator._decoding.drafter.draft = lambda *_: []  # drafts bring a few more shapes
    requests = [generator.submit(prompt, Options(20 if row else 5)) for row, prompt in enumerate(prompts[:8])]
    generator.step()
    torch.compiler.reset()
    generator.tree.run = torch.compile(generator.tree.run, backend=compiler, fullgraph=True, dynamic=False)
    for _ in range(8):
        generator.step()
    requests.append(generator.submit([30], Options(11)))
    while generator.busy:
        generator.step()
    assert compiler.frame_count == 1
    for request in requests:
        assert [request.ids] == reference(model, [request.prompt], len(request.ids), eos=[99])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_graphs_change_no_token(monkeypatch):
    monkeypatch.setenv("RAYTUNE_FT_CUDA_GRAPHS", "1")
    model, prompts = with_lora(lively().cuda()).eval(), related_prompts()
    generator = Generator(model, [], 0)
    assert generator.generate(prompts, 30) == reference(model, prompts, 30, eos=[99])
    assert generator.tree._graphs._graphs
