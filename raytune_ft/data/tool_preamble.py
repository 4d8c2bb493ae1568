"""Jinja to put before a chat template that has no place for tools, so that a served model sees them as in training.

It mirrors the text forms in tool_turns.py, and leaves a conversation without tools as it is.
"""

_TURNS = r"""
{%- set as_text = namespace(needed=false, messages=[], role='', content='') %}
{%- for m in messages %}
    {%- if m.role == 'tool' or m.tool_calls %}{%- set as_text.needed = true %}{%- endif %}
{%- endfor %}
{%- if as_text.needed %}
    {%- for m in messages %}
        {%- set as_text.role = m.role %}
        {%- set as_text.content = m.content or '' %}
        {%- if m.role == 'tool' %}
            {%- set as_text.role = 'user' %}
            {%- set as_text.content = '<tool_response>\n' ~ as_text.content ~ '\n</tool_response>' %}
        {%- endif %}
        {%- for call in (m.tool_calls if calls_as_text and m.tool_calls else []) %}
            {%- set given = call.function.arguments %}
            {%- set as_text.content = as_text.content ~ ('\n' if as_text.content else '')
                ~ '<tool_call>\n{"name": ' ~ (call.function.name | tojson)
                ~ ', "arguments": ' ~ (given if given is string else given | tojson) ~ '}\n</tool_call>' %}
        {%- endfor %}
        {%- if merges_turns and as_text.messages and as_text.messages[-1].role == as_text.role %}
            {%- set as_text.content = as_text.messages[-1].content ~ '\n' ~ as_text.content %}
            {%- set as_text.messages = as_text.messages[:-1] %}
        {%- endif %}
        {%- set as_text.messages = as_text.messages + [
            m if m.tool_calls and not calls_as_text else {'role': as_text.role, 'content': as_text.content}] %}
    {%- endfor %}
    {%- set messages = as_text.messages %}
{%- endif %}"""
_SCHEMAS = r"""
{%- if tools %}
    {%- set listed = namespace(text='<tools>\n') %}
    {%- for tool in tools %}{%- set listed.text = listed.text ~ (tool | tojson) ~ '\n' %}{%- endfor %}
    {%- set opening = listed.text ~ '</tools>\n\n' ~ messages[0].content %}
    {%- set messages = [{'role': messages[0].role, 'content': opening}] + messages[1:] %}
{%- endif %}"""


def tool_preamble(*, schemas: bool, calls: bool, results: bool, alternates: bool) -> str:
    """The first three say what the template lacks a place for."""
    flags = f"{{%- set calls_as_text = {calls} %}}{{%- set merges_turns = {alternates} %}}".lower()
    return (flags + _TURNS if calls or results else "") + (_SCHEMAS if schemas else "")
