"""Chat templates for DeepSeek V3.2 and V4, whose releases have Python code in place of one.

The turns and the markup are the releases'. The words that introduce the tools and the efforts are our own.
A prompt ends by opening the reasoning, or by closing it.
"""

# BLOCK stands for the name of the tag around a turn's calls.
_MACROS = """\
{%- set dsml = "\uff5cDSML\uff5c" %}
{%- macro explain_calls() %}
    {{- "## Tools\\n\\nTo call tools, end your reply with a block of this form:\\n" }}
    {{- "<" ~ dsml ~ "BLOCK>\\n<" ~ dsml ~ 'invoke name="NAME">\\n' }}
    {{- "<" ~ dsml ~ 'parameter name="KEY" string="true|false">VALUE</' ~ dsml ~ "parameter>\\n" }}
    {{- "</" ~ dsml ~ "invoke>\\n</" ~ dsml ~ "BLOCK>\\n\\n" }}
    {{- 'Write a string as it is, with string="true". Write any other value in JSON, with string="false".' }}
{%- endmacro %}
{%- macro list_tools() %}
    {%- for tool in tools %}{{ tool.function | tojson ~ "\\n" }}{% endfor %}
{%- endmacro %}
{%- macro write_calls(calls, no_arguments="") %}
    {{- "\\n\\n<" ~ dsml ~ "BLOCK>\\n" }}
    {%- for call in calls %}
        {{- "<" ~ dsml ~ 'invoke name="' ~ call.function.name ~ '">\\n' }}
        {%- for key, value in call.function.arguments.items() %}
            {{- "<" ~ dsml ~ 'parameter name="' ~ key ~ '" string="' ~ (value is string) | lower ~ '">' }}
            {{- (value if value is string else value | tojson) ~ "</" ~ dsml ~ "parameter>\\n" }}
        {%- else %}
            {{- no_arguments }}
        {%- endfor %}
        {{- "</" ~ dsml ~ "invoke>\\n" }}
    {%- endfor %}
    {{- "</" ~ dsml ~ "BLOCK>" }}
{%- endmacro %}
{%- set state = namespace(last_user=-1) %}
{%- for message in messages %}
    {%- if message.role == "user" %}{% set state.last_user = loop.index0 %}{% endif %}
{%- endfor %}
{%- set system = messages[0].content if messages[0].role == "system" else "" %}
"""

# Reasoning is kept only since the user's last message.
_V32 = """\
{{- bos_token ~ system }}
{%- if tools %}{{ "\\n\\n" ~ explain_calls() ~ "\\n\\n<functions>\\n" ~ list_tools() ~ "</functions>\\n" }}{% endif %}
{%- macro open_turn(previous, reasons) %}
    {{- "\\n\\n" if previous.role == "tool" else "<\uff5cAssistant\uff5c>" }}
    {{- "<think>" if reasons else "</think>" }}
{%- endmacro %}
{%- for message in messages %}
    {%- if message.role == "user" %}
        {{- "<\uff5cUser\uff5c>" ~ message.content }}
    {%- elif message.role == "assistant" %}
        {%- set reasons = thinking and loop.index0 > state.last_user %}
        {{- open_turn(loop.previtem or message, reasons) }}
        {%- if reasons %}{{ (message.reasoning_content or "") ~ "</think>" }}{% endif %}
        {{- message.content }}
        {%- if message.tool_calls %}{{ write_calls(message.tool_calls) }}{% endif %}
        {{- eos_token }}
    {%- elif message.role == "tool" %}
        {%- if loop.first or loop.previtem.role != "tool" %}{{ "\\n\\n<function_results>" }}{% endif %}
        {{- "\\n<result>" ~ message.content ~ "</result>" }}
        {%- if loop.last or loop.nextitem.role != "tool" %}{{ "\\n</function_results>" }}{% endif %}
    {%- elif not loop.first %}
        {{- raise_exception("a system message can only come first") }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ open_turn(messages[-1], thinking) }}{% endif %}"""

# Results are part of the user's turn. A conversation with tools keeps all its reasoning.
_V4 = """\
{{- bos_token }}
{%- if thinking and reasoning_effort == "high" %}
    {{- "Reasoning Effort: High.\\nWork through the problem step by step, and check each step.\\n\\n" }}
{%- elif thinking and reasoning_effort == "max" %}
    {{- "Reasoning Effort: Maximum.\\nTake as long as you need. Weigh the alternatives, try the hard cases, " }}
    {{- "and answer only once you have checked every step in more than one way.\\n\\n" }}
{%- endif %}
{{- system }}
{%- if tools %}
    {{- ("\\n\\n" if system else "") ~ explain_calls() }}
    {{- " Finish any reasoning before you call a tool.\\n\\nThe tools are:\\n" ~ list_tools() }}
{%- endif %}
{%- set keeps_all = tools or drop_thinking is false or "tool" in messages | map(attribute="role") %}
{%- for message in messages %}
    {%- if message.role in ("user", "tool") %}
        {{- "\\n\\n" if not loop.first and loop.previtem.role in ("user", "tool") else "<\uff5cUser\uff5c>" }}
        {{- message.content if message.role == "user" else "<tool_result>" ~ message.content ~ "</tool_result>" }}
    {%- elif message.role == "assistant" %}
        {{- "<\uff5cAssistant\uff5c>" }}
        {%- if thinking and (keeps_all or loop.index0 > state.last_user) %}
            {{- "<think>" ~ (message.reasoning_content or "") }}
        {%- endif %}
        {{- "</think>" ~ message.content }}
        {%- if message.tool_calls %}{{ write_calls(message.tool_calls, no_arguments="\\n") }}{% endif %}
        {{- eos_token }}
    {%- elif not loop.first %}
        {{- raise_exception("a system message can only come first") }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ "<\uff5cAssistant\uff5c>" ~ ("<think>" if thinking else "</think>") }}{% endif %}"""

# By model_type.
TEMPLATES = {
    "deepseek_v32": _MACROS.replace("BLOCK", "function_calls") + _V32,
    "deepseek_v4": _MACROS.replace("BLOCK", "tool_calls") + _V4,
}
