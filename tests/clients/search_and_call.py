"""Searches, calls and follows a task. Usage: KEY=… python search_and_call.py URL PROTOCOL_MODE"""

import asyncio
import json
import sys
from pathlib import Path

from connect import connect, get_text, parse_task_handle

STEPS = json.loads(Path(__file__).with_name("steps.json").read_text())


async def main(url, protocol_mode):
    async with connect(url, protocol_mode) as client:
        assert len((await client.list_tools()).tools) == 5
        for step in STEPS:
            query = {"query": step["query"]}
            found = await client.call_tool("mcp__router__search_and_activate", query)
            found = json.loads(get_text(found))
            assert step["tool"] in [tool["name"] for tool in found["tools"]], found
            assert "incomplete" not in found, found

            call = {"name": step["tool"], "arguments": step["arguments"]}
            result_text = get_text(
                await client.call_tool("mcp__router__call_tool", call)
            )
            assert not step.get("slow") or parse_task_handle(result_text), result_text
            while handle := parse_task_handle(result_text):
                result_text = get_text(
                    await client.call_tool("async_get_task_result", handle)
                )
            assert step["expect"] in result_text, result_text


asyncio.run(main(*sys.argv[1:]))
