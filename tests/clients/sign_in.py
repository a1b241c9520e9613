"""Signs in knowing only the URL, and prints where to send the browser: sign_in.py URL"""

import asyncio
import sys

import httpx2
from connect import get_text
from mcp import Client
from mcp.client.oauth import BrowserAuth
from mcp.client.streamable_http import streamable_http_client


async def print_url(url):
    print(url, flush=True)


async def main():
    auth = BrowserAuth("python", open_url=print_url)
    async with httpx2.AsyncClient(auth=auth, timeout=60) as http:
        transport = streamable_http_client(sys.argv[1], http_client=http)
        async with Client(transport) as client:
            result = await client.call_tool("mcp__mock__echo", {"text": "hi"})
            assert get_text(result) == "hi"


asyncio.run(main())
