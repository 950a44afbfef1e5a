"""The blocks that families are composed of. Each `record`s its steps for a batch."""
