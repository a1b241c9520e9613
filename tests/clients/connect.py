"""Connects the official Python client, as "legacy" or "modern"."""

import json
import os
import re
from contextlib import asynccontextmanager

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client


@asynccontextmanager
async def connect(url, protocol_mode, **options):
    headers = {"Authorization": f"Bearer {os.environ['KEY']}"}
    async with httpx2.AsyncClient(headers=headers, timeout=120) as http:
        transport = streamable_http_client(url, http_client=http)
        mode = "auto" if protocol_mode == "modern" else "legacy"
        async with Client(transport, mode=mode, **options) as client:
            expected = "2026-07-28" if protocol_mode == "modern" else "2025-11-25"
            assert client.protocol_version == expected
            yield client


def get_text(result):
    assert not result.is_error, result
    return result.content[0].text


def parse_task_handle(result_text):
    """The arguments for async_get_task_result, if the text is a task's handle."""
    found = re.search(r'\{"taskId".*\}', result_text)
    return found and json.loads(found[0])
