import json
from datetime import datetime

from colibri_client.library import conversations
from colibrid.ipc.protocol import Conversation, Turn


def test_a_conversation_is_exported_as_markdown_and_as_messages(sandbox):
    sandbox.serve()
    turns = [Turn("system", "Be brief."), Turn("user", "    蜂鸟?\n"), Turn("assistant", "A bird.", "Hm.\n\nYes.")]
    conversations.save(sandbox.socket, Conversation("my día", "small", datetime(2025, 1, 2, 3, 4), turns))
    assert sandbox.client("export", "my día").stdout == (
        "# my día\n\nWith small, begun 2025-01-02 03:04.\n\n## System\n\nBe brief.\n\n## User\n\n    蜂鸟?\n\n"
        "## Assistant\n\n> Hm.\n>\n> Yes.\n\nA bird.\n"
    )
    assert json.loads(sandbox.client("export", "my día", "--json").stdout) == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "    蜂鸟?\n"},
        {"role": "assistant", "content": "A bird.", "reasoning": "Hm.\n\nYes."},
    ]
    assert "no conversation is named 'other'" in sandbox.client("export", "other", code=1).stderr
    assert "can't be a conversation's name" in sandbox.client("export", "../a", code=2).stderr
