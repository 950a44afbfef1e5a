"""How many tokens a prompt may have, and what to tell someone whose prompt has more."""

from typing import NamedTuple

from colibrid.common.errors import ContextFullError

# Counting a prompt's tokens is useful just where it doesn't fit, so that is allowed well past the context.
_COUNTABLE_TOKENS = 1 << 18


class Context(NamedTuple):
    tokens: int
    advice: str = ""  # how to get more, in whole sentences

    def require_fit(self, prompt_tokens: int, is_exact: bool = True) -> None:
        if prompt_tokens > self.tokens:
            amount = prompt_tokens if is_exact else f"over {prompt_tokens}"
            problem = f"the prompt has {amount} tokens, and the context holds {self.tokens}"
            raise ContextFullError(f"{problem}. {self.advice}" if self.advice else problem)


class CountingLimit(Context):
    """For a prompt that is only counted or shown."""

    @classmethod
    def beside(cls, context: Context) -> "CountingLimit":
        return cls(max(2 * context.tokens, _COUNTABLE_TOKENS))

    def require_fit(self, prompt_tokens: int, is_exact: bool = True) -> None:
        if prompt_tokens > self.tokens:
            raise ContextFullError(f"the prompt has over {self.tokens} tokens, which is the most that can be counted")
