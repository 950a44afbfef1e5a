"""Tokens that end a turn in every model that has them. Many models' files name only some of theirs."""

# No text is ever meant by these, even where a vocabulary gives them the type of an ordinary token.
END_TOKENS = frozenset(
    {
        *("<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"),
        *("<eos>", "<turn|>", "<|tool_response>", "<end_of_turn>"),  # Gemma
        *("<|user|>", "<|observation|>"),  # GLM
        "[e~[",  # MiniMax
        *("<|return|>", "<|call|>"),  # gpt-oss
        "<|content_model_end_sampling|>",  # Inkling
        "<\uff5cend\u2581of\u2581sentence\uff5c>",  # DeepSeek
    }
)
