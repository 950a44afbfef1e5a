"""Where later prompts are likely to part from one. A model that forgets positions keeps its state there."""

from typing import NamedTuple


class TurnMarks(NamedTuple):
    """How a chat template's turns show in a prompt's tokens. A raw prompt has none."""

    assistant: int | None = None  # the control token that opens the assistant's turn. In most templates, every turn
    user: int | None = None  # the one that opens the user's, where that is another
    unsure_tokens: int = 2  # at the end of a prompt that opens no turn. A longer text may end with another token


def likely_branches(prompt: list[int], marks: TurnMarks, near: int) -> list[int]:
    """After the system message, and before the answer's header if that is `near` the end. Otherwise at the end."""
    turns = [position for position, token in enumerate(prompt) if token == marks.assistant]
    branches = [prompt.index(marks.user)] if marks.user is not None and marks.user in prompt else turns[1:2]
    branches += turns[-1:]
    if not turns or len(prompt) - turns[-1] > near:
        branches.append(len(prompt) - marks.unsure_tokens)
    return branches
