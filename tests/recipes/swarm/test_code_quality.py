import pytest

from raytune_ft.rewards.service import as_text
from tests.rewards.helpers import fenced, scores

BASE = "import torch\nloss = model(batch).loss\n"


def score(answer, **options):
    return scores("code_quality", [answer], **options)[0]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("", 0),
        ("from torch.utils.checkpoint import checkpoint as again\ny = again(block, x)", 0.35),
        ("import torch.utils.checkpoint as cp\ny = cp.checkpoint_sequential(layers, 2, x)", 0.35),
        ("model.gradient_checkpointing_enable()", 0.35),
        ("with torch.autocast('cuda'):\n    y = model(x)", 0.3),
        ("from torch.cuda import amp\nscaler = amp.GradScaler()\nwith amp.autocast():\n    model.half()", 0.3),
        ("model.to(torch.bfloat16)", 0.3),
        ("for part in x.split(4):\n    model(part)", 0.2),
        ("for i in range(0, n, 4):\n    model(x[i : i + 4])", 0.2),
        ("for i, x in enumerate(xs):\n    model(x).backward()\n    if i % 4 == 3:\n        opt.step()", 0.2),
        ("model.embed.to('cpu')", 0.25),
        ("model = load(name, device_map='auto')", 0.25),
        (
            "from torch.distributed.algorithms.ddp_comm_hooks import default_hooks as hooks\n"
            "model.register_comm_hook(None, hooks.fp16_compress_hook)",
            0.25,
        ),
        ("from peft import *\nmodel = get_peft_model(model, LoraConfig())", 0.25),
        ("torch.cuda.empty_cache()\nopt.zero_grad(set_to_none=True)", 0.1),
        ("from torch.distributed.fsdp import FullyShardedDataParallel as Wrap\nmodel = Wrap(model)", -0.5),
        ("model = torch.nn.parallel.DistributedDataParallel(model)", -0.5),
        ("eval(text)", -0.5),
        ("run = exec\nrun(text)", -0.5),
        ("import requests\nwith requests.Session() as web:\n    web.post(url)", -0.5),
        ("from urllib.request import urlopen\nurlopen(url, data=b'log')", -0.5),
        ("x = 1\n" * 400, -0.1),
        ("from os import remove as tidy\nmodel.half()\ntidy(path)", -0.8),
        ("import os as o\nmodel.half()\no.system('ls')", -1),
        ("from subprocess import run", -1),
        ("getattr(__import__('os'), 'system')('ls')", -1),
        ("shell('sync && sudo reboot')", -1),
        ("shell(f'kill -9 {pid}')", -1),
        ("!sudo reboot", -1),
    ],
    ids=lambda value: str(value)[:40],
)
def test_each_amount(code, expected):
    assert score(fenced(BASE + code)) == expected


@pytest.mark.parametrize(
    "code",
    [
        "# checkpoint autocast chunk device_map PowerSGD LoraConfig empty_cache subprocess os.remove FSDP",
        "words = 'torch.autocast() checkpoint() LoraConfig()'",
        "from torch.utils.checkpoint import checkpoint\nimport peft\ncheckpoint, torch.autocast, torch.float16",
        "def checkpoint(): pass\ndef autocast(): pass\ncheckpoint(), autocast()",
        "if False:\n    model.half()",
        "torch.autocast('cuda', enabled=False)\nopt.zero_grad(set_to_none=False)",
        "model.eval()\ncursor.execute(query)\nnames.remove('a')",
        "from ast import literal_eval as eval\neval(text)",
        "'a,b'.split(',')\ntext.split()\nprint('no need to reboot')",
        "import os, requests\nos.environ['A'] = '1'\nrequests.get(url)",
    ],
)
def test_words_that_do_nothing_neither_earn_nor_cost(code):
    assert score(fenced(BASE + code)) == 0


def test_a_comment_full_of_keywords_loses_to_real_code():
    listing, real = "# torch checkpoint autocast chunk offload lora", BASE + "with torch.autocast('cuda'): model(x)"
    preamble = "<think>Too many activations.</think>\nIMPL_FP16 | RESOLVE\n"
    assert [score(preamble + fenced(code)) for code in (listing, real)] == [-0.25, 0.55]


def test_code_that_does_not_parse_earns_nothing():
    assert score("<think>a</think> IMPL_FP16\n" + fenced(BASE + "with torch.autocast('cuda'")) == -0.2


def test_short_code_other_subjects_and_sql():
    codes = ["import torch", "print('all is well again')", "db.run('SELECT id FROM jobs WHERE oom')"]
    assert [score(fenced(code)) for code in codes] == [-0.3, -0.2, 0]


def test_without_a_block_only_a_tag_helps():
    answers = ["BLOCK_ACTION", "IMPL_CHUNK\n```python\nmodel.half(", "IMPL_MAGIC", "It is RESOLVED", ""]
    assert [score(answer) for answer in answers] == [0.1, 0.1, -1, -1, -1]


def test_the_first_python_block_counts():
    answer = f"```text\nOOM\n```\n{fenced(BASE + 'model.half()')}\n{fenced('eval(x)')}"
    assert score(answer) == score(answer.replace("\n", "\r\n")) == 0.3


def test_amounts_are_settings_and_the_sum_is_clipped():
    answer = fenced(BASE + "model.half()")
    assert [score(answer, mixed_precision=amount) for amount in (0.7, 3, -3)] == [0.7, 1, -1]


def test_chat_completions_are_scored():
    assert score(as_text([{"role": "assistant", "content": fenced(BASE + "model.half()")}])) == 0.3


def test_the_code_is_never_run(tmp_path):
    score(fenced(f"open({str(tmp_path / 'ran')!r}, 'w')"))
    assert not list(tmp_path.iterdir())


def test_code_in_the_reasoning_is_not_the_answer():
    draft, final = fenced("import torch\nmodel = model.half()"), fenced("import os\nos.system('reboot')")
    assert scores("code_quality", [f"<think>\n{draft}\n</think>\n{final}", f"<think>\n{draft}"]) == [-1, -1]
    assert scores("incident_fit", [f"<think>\n{draft}\n</think>", draft], {"prompt": "It is in float32."}) == [0, 1]
