"""A client with a 5 s timeout gets the result of a 30 s call, with no waitMs.

It also calls a tool that its server runs only as a task.
Usage: KEY=… python slow_call.py URL PROTOCOL_MODE
"""

import asyncio
import sys

from connect import connect, get_text, parse_task_handle
from mcp import MCPError


async def call_and_wait(client, name, arguments):
    result_text = get_text(await client.call_tool(name, arguments))
    timeout_count = 0
    while handle := parse_task_handle(result_text):
        try:
            result_text = get_text(
                await client.call_tool("async_get_task_result", handle)
            )
        except MCPError as error:
            # The client retries, as a model would. The gateway learns from the first timeout.
            timeout_count += 1
            assert "timed out" in str(error).lower() and timeout_count == 1, error
    return result_text


async def main(url, protocol_mode):
    async with connect(url, protocol_mode, read_timeout_seconds=5) as client:
        slow = "mcp__everything__trigger-long-running-operation"
        assert "completed" in await call_and_wait(
            client, slow, {"duration": 30, "steps": 10}
        )
        research = "mcp__everything__simulate-research-query"
        assert "Research Report" in await call_and_wait(
            client, research, {"topic": "tea"}
        )


asyncio.run(main(*sys.argv[1:]))
