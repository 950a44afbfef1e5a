"""Flags whose values are written as people write them."""

from collections.abc import Callable
from typing import TypeVar

import click

from colibrid.errors import ColibriError

T = TypeVar("T")


def parsed_by(parse: Callable[[str], T]) -> Callable[[click.Context, click.Parameter, str | None], T | None]:
    def callback(_: click.Context, __: click.Parameter, text: str | None) -> T | None:
        try:
            return None if text is None else parse(text)
        except ColibriError as error:
            raise click.BadParameter(str(error)) from error

    return callback
