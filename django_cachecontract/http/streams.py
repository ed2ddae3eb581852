"""Lets a streamed body read in its request's scope, after the middleware has returned."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any

from django.http import StreamingHttpResponse

from ..compat.pages import application_context, close_through


def keep_context(response: StreamingHttpResponse) -> None:
    """Call it inside the scope. A body's own ``with tenant()`` holds across its yields."""
    chunks: Any = response.streaming_content
    if response.is_async:
        # Not only our own variables: a router may keep the tenant's database in one.
        response.streaming_content = _with_values(chunks, application_context())
    else:
        context = copy_context()
        close_through(response, context.run)
        response.streaming_content = iter(partial(context.run, next, chunks, None), None)


async def _with_values(
    chunks: AsyncIterator[bytes], values: dict[ContextVar[Any], Any]
) -> AsyncIterator[bytes]:
    # Only a task can have a Context of its own, so the values are swapped in for each chunk.
    while True:
        tokens = [variable.set(value) for variable, value in values.items()]
        try:
            chunk = await anext(chunks, None)
        finally:
            for token in tokens:
                values[token.var] = token.var.get()
                token.var.reset(token)
        if chunk is None:
            return
        yield chunk
