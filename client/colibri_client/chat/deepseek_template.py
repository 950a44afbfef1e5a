"""A chat template for DeepSeek V3.2, whose release has Python code in place of one.

The turns and the markup are the release's. The words that introduce the tools are our own.
"""

FAMILY = "deepseek_v32"

# Reasoning is kept only since the user's last message. A prompt ends by opening the reasoning, or by closing it.
TEMPLATE = """\
{%- set dsml = "\uff5cDSML\uff5c" %}
{%- set state = namespace(last_user=-1) %}
{%- for message in messages %}
    {%- if message.role == "user" %}{% set state.last_user = loop.index0 %}{% endif %}
{%- endfor %}
{{- bos_token }}
{%- if messages[0].role == "system" %}{{ messages[0].content }}{% endif %}
{%- if tools %}
    {{- "\\n\\n## Tools\\n\\nTo call tools, end your reply with a block of this form:\\n" }}
    {{- "<" ~ dsml ~ "function_calls>\\n<" ~ dsml ~ 'invoke name="NAME">\\n' }}
    {{- "<" ~ dsml ~ 'parameter name="KEY" string="true|false">VALUE</' ~ dsml ~ "parameter>\\n" }}
    {{- "</" ~ dsml ~ "invoke>\\n</" ~ dsml ~ "function_calls>\\n\\n" }}
    {{- 'Write a string as it is, with string="true". Write any other value in JSON, with string="false".' }}
    {{- "\\n\\n<functions>\\n" }}
    {%- for tool in tools %}{{ tool.function | tojson ~ "\\n" }}{% endfor %}
    {{- "</functions>\\n" }}
{%- endif %}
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
        {%- if message.tool_calls %}
            {{- "\\n\\n<" ~ dsml ~ "function_calls>\\n" }}
            {%- for call in message.tool_calls %}
                {{- "<" ~ dsml ~ 'invoke name="' ~ call.function.name ~ '">\\n' }}
                {%- for key, value in call.function.arguments.items() %}
                    {{- "<" ~ dsml ~ 'parameter name="' ~ key ~ '" string="' ~ (value is string) | lower ~ '">' }}
                    {{- (value if value is string else value | tojson) ~ "</" ~ dsml ~ "parameter>\\n" }}
                {%- endfor %}
                {{- "</" ~ dsml ~ "invoke>\\n" }}
            {%- endfor %}
            {{- "</" ~ dsml ~ "function_calls>" }}
        {%- endif %}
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
