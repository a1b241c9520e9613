"""Two loopback sites for the checks of the browser recipe: deploy-sites.py NAMED_PORT UNNAMED_PORT.

The unnamed one prints a line for any contact at all, by TCP or by UDP.
"""

import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import BaseRequestHandler, TCPServer, UDPServer
from threading import Thread

named_port, unnamed_port = map(int, sys.argv[1:])


class Named(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(302 if self.path == "/redirect" else 200)
        self.send_header("Location", f"http://127.0.0.1:{unnamed_port}/")
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(b"<title>the named site</title>")


class Unnamed(BaseRequestHandler):
    def handle(self):
        print("contact by", type(self.server).__name__, flush=True)


for kind in TCPServer, UDPServer:
    server = kind(("127.0.0.1", unnamed_port), Unnamed)
    Thread(target=server.serve_forever, daemon=True).start()
ThreadingHTTPServer(("127.0.0.2", named_port), Named).serve_forever()
