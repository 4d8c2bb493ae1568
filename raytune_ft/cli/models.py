"""The commands that take a model."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from raytune_ft import api
from raytune_ft.cli.jobs import AsJson
from raytune_ft.cli.output import harmless, out, print_json, quietly
from raytune_ft.core.errors import InputError
from raytune_ft.tools.settings import FLAG_HELP

if TYPE_CHECKING:
    from raytune_ft.rollouts.samplers import ModelSampler

Model = Annotated[str, typer.Argument(help="A hub name, a model or adapter folder, or a run's folder or URI.")]
AnyModel = Annotated[
    str, typer.Argument(help="A hub name, a model, adapter or run's folder, a GGUF file, or a name at --endpoint.")
]
Endpoint = Annotated[
    str | None,
    typer.Option(metavar="URL", help="Ask an OpenAI-compatible server, with any key in RAYTUNE_FT_ENDPOINT_KEY."),
]
LlamaCpp = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The folder of llama.cpp's programs, if not on PATH.")
]
FromStage = Annotated[
    str | None, typer.Option("--stage", metavar="NAME", help="Of a run: this stage's model, in place of the last.")
]
TrustCode = Annotated[bool, typer.Option("--trust-remote-code", help="Run the code that the model brings with it.")]
Rewards = Annotated[
    list[str] | None,
    typer.Option(
        "--reward",
        metavar="NAME",
        help="Score generated answers by a built-in reward, file.py:function, or '{use: NAME, OPTION: VALUE}'. "
        "Repeatable. Those of the model's training if left out.",
    ),
]
Tools = Annotated[list[str] | None, typer.Option("--tools", metavar="SPEC", help=f"{FLAG_HELP} Repeatable.")]
AnswerFile = Annotated[
    Path | None, typer.Option("--out", metavar="FILE", help="Write each row's answer and scores to this .jsonl file.")
]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="A setting of the environment or of the data source."),
]
MaxTokens = Annotated[
    int | None, typer.Option(min=1, help="The longest answer; that of the model's training if left out.")
]


def evaluate(
    model: AnyModel,
    env: Annotated[str | None, typer.Option(metavar="NAME", help="Run full episodes of this environment.")] = None,
    url: Annotated[str | None, typer.Option(help="A remote simulator, in place of the built-in one.")] = None,
    episodes: Annotated[int | None, typer.Option(min=1, help="Episodes for each task; 5 if left out.")] = None,
    data: Annotated[str | None, typer.Option(metavar="FILE", help="Score the rows of this file.")] = None,
    rewards: Rewards = None,
    tools: Tools = None,
    pass_at: Annotated[
        list[int] | None, typer.Option(metavar="K", help="Also sample answers, and give pass@K. Repeatable.")
    ] = None,
    samples: Annotated[
        int | None, typer.Option(min=1, help="Answers for each row, for --pass-at; the largest K if left out.")
    ] = None,
    temperature: Annotated[float | None, typer.Option(help="Of those samples; 1 if left out.")] = None,
    file: AnswerFile = None,
    settings: Set = None,
    benchmarks: Annotated[
        list[str] | None,
        typer.Option("--benchmark", metavar="NAME", help="A task of lm-evaluation-harness, or its file. Repeatable."),
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Of each benchmark, only its first rows.")] = None,
    shots: Annotated[int | None, typer.Option(min=0, help="Examples in each of a benchmark's prompts.")] = None,
    chat_template: Annotated[bool, typer.Option("--chat-template", help="Ask a benchmark's rows as chats.")] = False,
    endpoint: Endpoint = None,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The model that a GGUF file from elsewhere was made of.")
    ] = None,
    as_trained: Annotated[
        bool,
        typer.Option(
            "--as-trained/--as-given",
            help="Start from the settings that the environment or the data had in training, or from --set alone.",
        ),
    ] = True,
    max_tokens: MaxTokens = None,
    stage: FromStage = None,
    llama_cpp: LlamaCpp = None,
    trust_remote_code: TrustCode = False,
    as_json: AsJson = False,
) -> None:
    """Held-out scores of a model, on a data file, in an environment or on a standard benchmark."""
    from raytune_ft.cli.benchmarks import show_benchmarks
    from raytune_ft.cli.progress import TerminalWatcher
    from raytune_ft.cli.scores import show_metrics
    from raytune_ft.cli.tables import show_episodes

    with quietly():
        result = api.evaluate(
            model,
            data=data,
            rewards=rewards,
            tools=tools or (),
            pass_at=pass_at or (),
            samples=samples,
            temperature=temperature,
            out=file,
            env=env,
            settings=settings,
            url=url,
            episodes=episodes,
            benchmarks=benchmarks or (),
            limit=limit,
            shots=shots,
            chat_template=chat_template,
            max_tokens=max_tokens,
            as_trained=as_trained,
            stage=stage,
            endpoint=endpoint,
            tokenizer=tokenizer,
            llama_cpp=llama_cpp,
            trust_remote_code=trust_remote_code,
            watcher=TerminalWatcher(),
        )
    show = show_benchmarks if benchmarks else show_episodes if env else show_metrics
    (print_json if as_json else show)(result.to_json())


def compare(
    a: Annotated[str, typer.Argument(help="The model to compare against, such as the base model.")],
    b: Annotated[str, typer.Argument(help="The model in question. Each is whatever `eval` takes.")],
    data: Annotated[str, typer.Option(metavar="FILE", help="Both answer the rows of this file.")],
    rewards: Rewards = None,
    tools: Tools = None,
    file: AnswerFile = None,
    settings: Set = None,
    max_tokens: MaxTokens = None,
    stage_a: Annotated[str | None, typer.Option(metavar="NAME", help="Of run A: this stage's model.")] = None,
    stage_b: Annotated[str | None, typer.Option(metavar="NAME", help="Of run B: this stage's model.")] = None,
    endpoint_a: Annotated[str | None, typer.Option(metavar="URL", help="The server that has model A.")] = None,
    endpoint_b: Annotated[str | None, typer.Option(metavar="URL", help="The server that has model B.")] = None,
    llama_cpp: LlamaCpp = None,
    trust_remote_code: TrustCode = False,
    as_json: AsJson = False,
) -> None:
    """Score two models on the same rows, and say whether B is better."""
    from raytune_ft.cli.progress import TerminalWatcher
    from raytune_ft.cli.scores import show_comparison

    with quietly():
        result = api.compare(
            a,
            b,
            data=data,
            rewards=rewards,
            tools=tools or (),
            settings=settings,
            max_tokens=max_tokens,
            out=file,
            stages=(stage_a, stage_b),
            endpoints=(endpoint_a, endpoint_b),
            llama_cpp=llama_cpp,
            trust_remote_code=trust_remote_code,
            watcher=TerminalWatcher(),
        )
    if as_json:
        print_json(result.to_json())
    else:
        show_comparison(result)


def generate(
    model: AnyModel,
    prompt: Annotated[str, typer.Argument(help="The user's message.")],
    system: Annotated[
        str | None, typer.Option(help="A system message, in place of the one it was trained with.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 256,
    top_k: Annotated[
        int | None, typer.Option(min=1, metavar="K", help="Print the K likeliest answers, each after its probability.")
    ] = None,
    stage: FromStage = None,
    endpoint: Endpoint = None,
    llama_cpp: LlamaCpp = None,
    trust_remote_code: TrustCode = False,
) -> None:
    """Print a model's greedy answer."""
    from raytune_ft.pipeline.inference import answering, is_gguf, model_of_stage
    from raytune_ft.rollouts.loop import answer

    if not prompt:
        raise InputError("the prompt is empty")
    asked = prompt if system is None else [{"role": "system", "content": system}, {"role": "user", "content": prompt}]
    model = model_of_stage(model, stage, endpoint)
    if top_k and (endpoint or is_gguf(model)):
        raise InputError("--top-k searches the model's own probabilities, so it needs a folder, a run or a hub name")
    with quietly(), answering(model, endpoint, llama_cpp, trust_remote_code, max_tokens) as sampler:
        if top_k:
            [found] = cast("ModelSampler", sampler).top_answers([asked], top_k)
            text = "\n".join(f"{chance:.4g}\t{json.dumps(each.text, ensure_ascii=False)}" for each, chance in found)
        else:
            [text] = answer(sampler, [asked])[0].answers
    print(harmless(text) if out.is_terminal else text)
