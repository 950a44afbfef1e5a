"""Fields of other servers' requests that we don't implement. One that would change the answer is never passed over."""

import logging
from collections.abc import Collection, Mapping

from colibrid.common.errors import ColibriError

log = logging.getLogger(__name__)

MAX_LOGGED_FIELDS = 256

# Fields, each with the values at which it does nothing. Many clients send those with every request.
IdleValues = dict[str, tuple[object, ...]]

_UNSUPPORTED: IdleValues = {
    # OpenAI and Anthropic
    **dict.fromkeys(("n", "best_of"), (1,)),
    **dict.fromkeys(("functions", "mcp_servers"), ([],)),
    **dict.fromkeys(("audio", "web_search_options", "container", "previous_response_id"), ()),
    "text": ({}, {"format": {"type": "text"}}),
    "instructions": ("",),
    "function_call": ("none", "auto"),
    "modalities": (["text"], []),
    "verbosity": ("medium",),
    "echo": (False,),
    "suffix": ("",),
    # Samplers of llama.cpp, vLLM, SGLang and OpenRouter
    **dict.fromkeys(("typical_p", "typ_p", "tfs_z", "tfs", "length_penalty", "encoder_repetition_penalty"), (1,)),
    **dict.fromkeys(("mirostat", "mirostat_mode", "dry_multiplier", "xtc_probability", "dynatemp_range"), (0,)),
    **dict.fromkeys(("top_a", "smoothing_factor", "epsilon_cutoff", "eta_cutoff", "no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("min_tokens", "min_new_tokens", "n_probs", "n_indent"), (0,)),
    **dict.fromkeys(("top_n_sigma", "t_max_predict_ms", "adaptive_target"), (-1, 0)),
    **dict.fromkeys(("n_cmpl", "num_beams"), (1,)),
    **dict.fromkeys(("use_beam_search", "post_sampling_probs", "grammar_lazy"), (False,)),
    **dict.fromkeys(("samplers", "grammar_triggers", "bad_words", "banned_strings", "stop_token_ids"), ([],)),
    **dict.fromkeys(("allowed_token_ids", "logits_processors", "stop_regex", "lora", "images", "image_data"), ([],)),
    **dict.fromkeys(("custom_logit_processor", "lora_path", "prompt_logprobs", "prompt_embeds"), ()),
    **dict.fromkeys(("structural_tag", "guided_whitespace_pattern"), ()),
    "min_keep": (0, 1),
    "do_sample": (True,),
    # What the prompt and the answer are made of
    **dict.fromkeys(("chat_template", "template", "truncate_prompt_tokens"), ("",)),
    **dict.fromkeys(("include_stop_str_in_output", "no_stop_trim", "raw", "thinking_forced_open"), (False,)),
    **dict.fromkeys(("skip_special_tokens", "separate_reasoning", "include_reasoning", "parse_tool_calls"), (True,)),
    **dict.fromkeys(("options", "sampling_params", "extra_body", "vllm_xargs", "nvext"), ({},)),
    "reasoning_format": ("auto", "deepseek"),
}
# Other routes honour these. Where a route doesn't, a value that is empty or "auto" does nothing.
_ON_OTHER_ROUTES = {
    *("system", "tools", "tool_choice", "parallel_tool_calls", "logprobs", "top_logprobs", "context_management"),
    *("add_generation_prompt", "add_special_tokens", "continue_final_message", "chat_template_kwargs", "documents"),
    *("enable_thinking", "think", "thinking", "thinking_budget", "thinking_budget_tokens", "thinking_token_budget"),
    *("reasoning", "reasoning_effort", "reasoning_budget", "reasoning_budget_tokens"),
}
_ADVICE = {
    "n": "Only /v1/chat/completions and /v1/completions give several choices",
    "text": "Use response_format",
    "instructions": "Use a system message",
    "conversation": "Use previous_response_id",
    "messages": "Use input",
    "functions": "Use tools",
    "function_call": "Use tool_choice",
    "stop_token_ids": "Use stop",
    "chat_template": "`colibrid add PATH --chat-template FILE` sets one",
    **dict.fromkeys(("options", "sampling_params", "extra_body", "nvext"), "Give its fields at the top of the request"),
}
# These change no answer, or only tune a sampler that is refused above.
_HARMLESS = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "cache_control", "keep_alive"),
    *("prompt_cache_key", "prompt_cache_retention", "id_slot", "timings_per_token", "return_progress", "priority"),
    *("prompt_cache_options", "client_metadata", "stream_options", "truncation", "max_tool_calls"),
    "t_max_prompt_ms",  # llama-server takes it, and does nothing with it
    *("mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold"),
    *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
}

_logged: set[str] = set()


def _refusal(name: str) -> ColibriError:
    return ColibriError(f"{name} is not supported. {_ADVICE.get(name, 'Leave it out')}")


def check_other_fields(fields: Mapping[str, object], honoured: Collection[str], unsupported: IdleValues) -> None:
    """`unsupported` are the route's own."""
    for name, value in fields.items():
        if name in unsupported:
            if value not in unsupported[name]:
                raise _refusal(name)
        elif name in honoured or name in _HARMLESS:
            continue
        elif name in _UNSUPPORTED:
            if value not in _UNSUPPORTED[name]:
                raise _refusal(name)
        elif name in _ON_OTHER_ROUTES:
            if value and value != "auto":
                raise ColibriError(f"{name} is not supported on this route. Leave it out")
        elif name[:100] not in _logged and len(_logged) < MAX_LOGGED_FIELDS:
            _logged.add(name[:100])
            log.warning("Requests have a field that we don't know, and pass over: %.100r", name)
