"""Tool calls: how each family spells them, finding them in an answer, and forcing them."""
