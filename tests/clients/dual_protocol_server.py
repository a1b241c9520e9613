"""A server on the official Python SDK that supports both protocol modes.

Usage: dual_protocol_server.py [--http]
With --http, it listens on a loopback port and prints that port.
"""

import socket
import sys

import uvicorn
from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("both")


@server.tool()
def get_protocol_version(ctx: Context) -> str:
    return ctx.request_context.protocol_version


if "--http" in sys.argv:
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    config = uvicorn.Config(server.streamable_http_app(), access_log=False)
    uvicorn.Server(config).run(sockets=[listener])
else:
    server.run()
