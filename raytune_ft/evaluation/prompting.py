"""How a model was prompted in training, so that it is prompted the same way wherever it is used."""

import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from raytune_ft.core.errors import InputError
from raytune_ft.core.files import read_json
from raytune_ft.data.chat import Renderer, is_templated, render_prompt
from raytune_ft.data.prompt_template import PromptTemplate
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.data.turns import PLAIN_TEMPLATE
from raytune_ft.models.turns import around_question, automatic_start, render, system_prompt_in
from raytune_ft.stage.origin import newest_first, read_origin

Messages = list[dict[str, Any]]

_SYSTEM_ROLES = ("system", "developer")
_NO_THINKING = {"enable_thinking": False}
_TOOL_SCHEMAS = re.compile(r'"type": "function"|<tools>\n|<tool_response>\n|namespace functions \{')


@dataclass(frozen=True)
class Prompting:
    # Through the tokenizer's chat template, if it has one; as "User: … Assistant:"; or as the bare text.
    style: Literal["template", "transcript", "text"] = "template"
    system_prompt: str | None = None
    template_options: dict[str, Any] = field(default_factory=dict)
    keep_tokens: tuple[str, ...] = ()
    uses_tools: bool = False
    separator: str = ""  # after a bare text
    in_template: bool = False  # whether the saved chat template does all this already, as an export's does
    # The words of a source's `prompt` template before its first column and after its last. A question gets each,
    # unless it has it.
    opening: str = ""
    closing: str = ""

    @classmethod
    def of(cls, folder: Path | None, tokenizer: Any) -> Self:
        """That of the model's newest stage that had prompts; the defaults for a model from elsewhere."""
        origin = read_origin(folder) if folder else {}
        if "prompting" in origin:
            return cls(**origin["prompting"])
        stage = next((past for past in newest_first(origin) if past["kind"] != "cpt"), None)
        if folder is None or stage is None:
            return cls()
        return replace(cls._of_stage(stage, origin, folder, tokenizer), **_template_ends(stage["settings"]))

    @classmethod
    def _of_stage(cls, stage: dict[str, Any], origin: dict[str, Any], folder: Path, tokenizer: Any) -> Self:
        settings = stage["settings"]
        texts = _saved_texts(folder, tokenizer) if stage is origin["stage"] else []
        options, kept = settings.get("template_options") or {}, tuple(settings.get("keep_tokens", ()))
        uses_tools = "tools" in options or any(map(_TOOL_SCHEMAS.search, texts))
        if tokenizer.chat_template and (settings.get("chat") is not False or _templated(texts, tokenizer, options)):
            if not _templated(texts, tokenizer, options) and _templated(texts, tokenizer, _NO_THINKING | options):
                options = _NO_THINKING | options  # multiple-choice rows ask for that by themselves
            system = stage.get("system_prompt", _shared_system_prompt(texts, tokenizer, options))
            return cls("template", system, options, kept, uses_tools)
        system = stage.get("system_prompt", _shared_system_prompt(texts, tokenizer, {"chat_template": PLAIN_TEMPLATE}))
        if any(map(_is_transcript, texts)) if texts else system or settings.get("chat") is True:
            return cls("transcript", system, keep_tokens=kept, uses_tools=uses_tools)
        separator = "\n" if texts and all(text.endswith("\n") for text in texts) else ""
        return cls("text", keep_tokens=kept, separator=separator)

    def prompt_ids(self, tokenizer: Any, prompt: str | Messages) -> list[int]:
        """By training's own code, which makes it the reference for `ship`."""
        return render_prompt(tokenizer, self.complete(tokenizer, prompt), self.rendering)

    @property
    def rendering(self) -> Rendering:
        chat: Literal["auto", False] = "auto" if self.style == "template" else False
        return Rendering(chat=chat, template_options=self.template_options, keep_tokens=self.keep_tokens)

    @property
    def after_text(self) -> str:
        """All that follows a bare text."""
        return self.closing if self.closing[-1:].isspace() else self.closing + self.separator

    def complete(self, tokenizer: Any, prompt: str | Messages) -> str | Messages:
        """What a caller asks, as a training row would hold it. The caller's own system message wins."""
        prompt = self._in_prompt_template(tokenizer, prompt)
        if isinstance(prompt, str):
            if self.style == "text":
                return prompt if prompt[-1:].isspace() else prompt + self.separator
            if self.style == "template" and not self.system_prompt:
                return prompt
            if is_templated(tokenizer, prompt, self.rendering):
                return prompt
            prompt = [{"role": "user", "content": prompt}]
        if self.system_prompt and prompt[0]["role"] not in _SYSTEM_ROLES:
            return [{"role": "system", "content": self.system_prompt}, *prompt]
        return prompt

    def _in_prompt_template(self, tokenizer: Any, prompt: str | Messages) -> str | Messages:
        def framed(text: str) -> str:
            text = text if text.startswith(self.opening) else self.opening + text
            return text if text.endswith(self.closing) else text + self.closing

        if not (self.opening or self.closing):
            return prompt
        if isinstance(prompt, str):
            return prompt if is_templated(tokenizer, prompt, self.rendering) else framed(prompt)
        asks = [one["role"] == "user" and isinstance(one.get("content"), str) for one in prompt]
        return [
            one | {"content": framed(one["content"])} if ask else one for one, ask in zip(prompt, asks, strict=True)
        ]

    def ship(self, tokenizer: Any) -> None:
        """Makes the tokenizer's chat template write a caller's messages as training would have."""
        if self.in_template:
            return
        options = {name: _jinja(value) for name, value in self.template_options.items()}
        if "tools" in options:  # those of training are the default, and a caller's own take their place
            options["tools"] = f"tools or {options['tools']}"
        defaults = "".join(f"{{%- set {name} = {value} %}}" for name, value in options.items()) + self._default_system()
        defaults += self._prompt_template()
        defaults += Renderer(tokenizer, self.rendering).tool_preamble() if self.uses_tools else ""
        if self.style != "template":
            template = PLAIN_TEMPLATE if self.style == "transcript" else _text_template(self.separator)
            tokenizer.chat_template = defaults + ("{{ bos_token }}" if automatic_start(tokenizer) else "") + template
        elif defaults and isinstance(tokenizer.chat_template, dict):
            tokenizer.chat_template = {name: defaults + text for name, text in tokenizer.chat_template.items()}
        elif defaults and not tokenizer.chat_template.startswith(defaults):
            tokenizer.chat_template = defaults + tokenizer.chat_template

    def differences(self, trained: Any, shipped: Any, chats: list[Messages]) -> list[str]:
        """Where a shipped tokenizer writes a caller's messages otherwise than training would have."""
        found = []
        for messages in chats if shipped.chat_template else ():
            is_lone = len(messages) == 1
            try:
                expected = self.prompt_ids(trained, messages[0]["content"] if is_lone else messages)
            except InputError:  # the template takes no such conversation
                continue
            text = render(shipped, messages)
            if text is None and is_lone:
                found.append("the chat template refuses a lone question")
            elif text is not None and shipped.encode(text, add_special_tokens=False) != expected:
                found.append(f"training saw {trained.decode(expected)[:200]!r} and callers get {text[:200]!r}")
        return found

    def with_system_prompt(self, text: str) -> Self:
        return self if text == self.system_prompt else replace(self, system_prompt=text, in_template=False)

    def for_rows(self, tokenizer: Any, rendering: Rendering) -> Rendering:
        """A stage's rendering for other rows: with this tokenizer, those without a system message get the default."""
        if self.system_prompt:
            replace(self, template_options={}, opening="", closing="").ship(tokenizer)
            return rendering.model_copy(update={"chat": "auto"})
        if self.in_template and self.style != "template" and rendering.chat == "auto":  # training had no template
            return rendering.model_copy(update={"chat": False})
        return rendering

    def _prompt_template(self) -> str:
        if not (self.opening or self.closing):
            return ""
        opening, closing = _jinja(self.opening), _jinja(self.closing)
        return (
            "{%- set framed = namespace(messages=[]) %}{%- for one in messages %}"
            "{%- if one['role'] == 'user' and one['content'] is string %}"
            "{%- set text = one['content'] %}"
            f"{{%- set text = text if text.startswith({opening}) else {opening} + text %}}"
            f"{{%- set text = text if text.endswith({closing}) else text + {closing} %}}"
            "{%- set framed.messages = framed.messages + [{'role': 'user', 'content': text}] %}"
            "{%- else %}{%- set framed.messages = framed.messages + [one] %}{%- endif %}"
            "{%- endfor %}{%- set messages = framed.messages %}"
        )

    def _default_system(self) -> str:
        if not self.system_prompt:
            return ""
        return (
            f"{{%- if messages and messages[0]['role'] not in {_jinja(_SYSTEM_ROLES)} %}}"
            f"{{%- set messages = [{{'role': 'system', 'content': {_jinja(self.system_prompt)} }}] + messages %}}"
            "{%- endif %}"
        )


def as_sent(shipped: Any, ids: list[int]) -> Messages | None:
    """The lone question that a caller would send for a trained prompt; None where it is more than that."""
    around = around_question(shipped, {}) if shipped.chat_template else None
    text = shipped.decode(ids, clean_up_tokenization_spaces=False)
    if not around or not text.startswith(around[0]) or not text.endswith(around[1]):
        return None
    question = text.removeprefix(around[0]).removesuffix(around[1])
    is_plain = question.strip() and not any(token in question for token in shipped.get_added_vocab())
    return [{"role": "user", "content": question}] if is_plain else None


def _template_ends(settings: dict[str, Any]) -> dict[str, Any]:
    """Empty unless all of the stage's sources have templates that open and close alike."""
    sources = data if isinstance(data := settings.get("data"), list) else []
    texts = [PromptTemplate.parse(one["prompt"]).texts if one.get("prompt") else ("",) for one in sources]
    ends = {(each[0], each[-1]) for each in texts}
    return dict(zip(("opening", "closing"), ends.pop(), strict=True)) if len(ends) == 1 else {}


def _text_template(separator: str) -> str:
    """One question stays bare. A longer conversation is written as training writes one without a template."""
    ending = f"{{{{ {_jinja(separator)} if messages[0].content[-1:].strip() else '' }}}}" if separator else ""
    return (
        "{% if messages and messages[0].role == 'user' and messages | length <= 2 %}{{ messages[0].content }}"
        + ending
        + "{% for m in messages[1:] %}{{ m.content }}{{ eos_token }}{% endfor %}{% else %}"
        + PLAIN_TEMPLATE
        + "{% endif %}"
    )


def _jinja(value: Any) -> str:
    """JSON, but for its `null`, which a tool's schema can hold at any depth."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_jinja(key)}: {_jinja(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_jinja, value))}]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def _saved_texts(folder: Path, tokenizer: Any) -> list[str]:
    saved = (read_json(folder / "prompts.json") or {}).get("prompts", ())
    return [tokenizer.decode(each["ids"], clean_up_tokenization_spaces=False) for each in saved if each["ids"]]


def _templated(texts: list[str], tokenizer: Any, options: dict[str, Any]) -> bool:
    around = around_question(tokenizer, options)
    return bool(texts and around and around[1].strip()) and all(text.endswith(around[1]) for text in texts if around)


def _is_transcript(text: str) -> bool:
    return text.endswith("\n\nAssistant:") and "User: " in text


def _shared_system_prompt(texts: list[str], tokenizer: Any, options: dict[str, Any]) -> str | None:
    """For a stage that was recorded without it, from the prompts that it saved."""
    found = {system_prompt_in(tokenizer, text, options) for text in texts}
    return found.pop() if len(found) == 1 else None
