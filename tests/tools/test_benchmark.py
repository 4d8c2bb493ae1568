from dataclasses import replace

from benchmarks import tool_use
from benchmarks.comparison import MICRO, differences
from benchmarks.trial import Trial
from benchmarks.workloads import WORKLOADS, load_rows
from tests.data.tokenizers_for_tests import letters
from tests.tiny import CHATML
from tests.tools.helpers import call, calling_model


def test_trls_own_tool_loop_has_the_same_conversations_and_losses(tmp_path):
    calls = [call("lookup", person=name, field="boss") for name in ("Ben", "Tom", "Nobody")]
    model, workload = calling_model(tmp_path, calls, CHATML, "<|im_end|>"), WORKLOADS["grpo-tools"]
    workload = replace(workload, settings=workload.settings | {"max_completion_length": 900, "learning_rate": 1e-2})
    ours = Trial(workload, model, workload.lora, load_rows(workload, model, None, 2), "ours", {MICRO: 8}, 2)
    logs = [replace(ours, side=side).run()["logs"] for side in ("ours", "peer")]
    assert differences(*logs, workload.compared, 1e-3) == []
    assert logs[1][0]["tools/call_frequency"] > 0.5 and logs[0][0]["grad_norm"] > 0
    end = letters(CHATML).convert_tokens_to_ids("<|im_end|>")
    assert {row["labels"].count(end) for row in tool_use.demonstrations(model)} == {3}
