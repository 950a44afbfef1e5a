"""Where the bytes live, and how they move."""
