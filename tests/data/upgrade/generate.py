#!/usr/bin/env python3
"""Writes the upgrade fixtures with a released binary. See README.md."""

import argparse
import base64
import contextlib
import hashlib
import html
import json
import re
import secrets
import shutil
import sqlite3
import subprocess
import tarfile
import tempfile
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlencode, urljoin, urlsplit

AUTHORITY_PORT = 18471
EMBEDDINGS_PORT = 18472
AUTHORITY_URL = f"http://127.0.0.1:{AUTHORITY_PORT}"
REDIRECT_URI = f"{AUTHORITY_URL}/client"
# The lifetimes of OAuth grants and browser sessions are not configurable. This is the year 2100.
EXTEND_EXPIRY_SQL = "UPDATE keys SET expires_at = 4102444800000 WHERE expires_at IS NOT NULL"


def define_tools(*names, **descriptions):
    descriptions = {name: name for name in names} | descriptions
    return {
        "tools": [
            {"name": name, "description": text, "inputSchema": {"type": "object"}}
            for name, text in descriptions.items()
        ]
    }


def embed_text(text):
    vectors = {"knock": [1, 0.9, 0], "echo": [1, 0, 0], "whoami": [0, 1, 0]}
    return next((vector for word, vector in vectors.items() if word in text), [0, 0, 1])


class MockHandler(BaseHTTPRequestHandler):
    """The embeddings endpoint, and the `desk` server with its authorization server."""

    def do_GET(self):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        match url.path:
            case "/.well-known/oauth-protected-resource/mcp":
                self.send_json({"resource": f"{AUTHORITY_URL}/mcp", "authorization_servers": [AUTHORITY_URL]})
            case "/.well-known/oauth-authorization-server":
                paths = {"authorization": "authorize", "token": "token", "registration": "register"}
                endpoints = {f"{name}_endpoint": f"{AUTHORITY_URL}/{path}" for name, path in paths.items()}
                self.send_json({"issuer": AUTHORITY_URL, "code_challenge_methods_supported": ["S256"]} | endpoints)
            case "/authorize":
                self.send_json(
                    {}, 303, location=f"{query['redirect_uri']}?{urlencode({'code': 'code', 'state': query['state']})}"
                )
            case "/client":
                self.send_json(query)
            case _:
                self.send_json({}, 404)

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        match self.path:
            case "/register":
                self.send_json({"client_id": "registered", "redirect_uris": []})
            case "/token":
                tokens = {f"{kind}_token": f"{kind}-MARKER-ada-0" for kind in ["access", "refresh"]}
                self.send_json(tokens | {"token_type": "Bearer", "expires_in": 3600})
            case "/mcp" if "authorization" not in self.headers:
                self.send_json({}, 401)
            case "/mcp":
                request = json.loads(body)
                # The same definitions as `MockOAuthServer` in tests/e2e/support lists.
                tools = [{"name": name, "inputSchema": {"type": "object"}} for name in ["whoami", "leak", "only_ada"]]
                results = {
                    "initialize": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}},
                    "tools/list": {"tools": tools},
                }
                response = {"jsonrpc": "2.0", "id": request.get("id"), "result": results.get(request["method"], {})}
                self.send_json(response, 200 if "id" in request else 202)
            case _:
                self.send_json({"data": [{"embedding": embed_text(text)} for text in json.loads(body)["input"]]})

    def send_json(self, value, status=200, **headers):
        self.send_response(status)
        for name, text in (headers | {"content-type": "application/json"}).items():
            self.send_header(name, text)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, format, *args):
        pass


def wait_until(predicate):
    deadline = time.monotonic() + 60
    while not predicate():
        assert time.monotonic() < deadline, "timed out after 60 seconds"
        time.sleep(0.1)


class Installation:
    """A config, a data directory and a browser, for the released binary."""

    def __init__(self, directory, options, database_url):
        self.directory = directory
        self.binary = options.gateway.resolve()
        self.environment = {
            "PATH": f"{options.fixture.resolve().parent}:/usr/bin:/bin",
            "GATEWAY_PROFILE": "web",
            "GATEWAY_DATA_DIR": str(directory / "data"),
            "OPERATOR_TOKEN": "operator-token-1",
        } | ({"GATEWAY_DATABASE_URL": database_url} if database_url else {})
        self.cookies = urllib.request.HTTPCookieProcessor()
        self.browser = urllib.request.build_opener(urllib.request.ProxyHandler({}), self.cookies)
        shutil.copy(options.output_directory / "gateway.toml", directory)
        (directory / "catalogs").mkdir()

    def write_catalog(self, name, catalog):
        (self.directory / f"catalogs/{name}.json").write_text(json.dumps(catalog) + "\n")

    def run_command(self, *args):
        return subprocess.check_output(
            [self.binary, *args], cwd=self.directory, env=self.environment, text=True
        ).strip()

    @contextlib.contextmanager
    def run_gateway(self):
        command = [self.binary, "serve", "--listen", "127.0.0.1:0"]
        with subprocess.Popen(
            command, cwd=self.directory, env=self.environment, stdout=subprocess.PIPE, text=True
        ) as process:
            assert process.stdout
            try:
                self.url = next(
                    found[0] for line in process.stdout if (found := re.search(r"http://127.0.0.1:\d+", line))
                )
                yield
            finally:
                process.terminate()
                process.communicate()

    def send_request(self, path, body=None, headers=None):
        request = urllib.request.Request(
            urljoin(self.url, path), None if body is None else body.encode(), {"accept": "text/html"} | (headers or {})
        )
        return self.browser.open(request).read().decode()

    def submit_form(self, path, fields):
        form = self.send_request(path).split("<form ")[1]
        hidden_fields = {
            name: html.unescape(value) for name, value in re.findall(r'type="hidden" name="(.*?)" value="(.*?)"', form)
        }
        action = re.findall(r'action="(.*?)"', form)[0]
        return self.send_request(html.unescape(action), urlencode(hidden_fields | fields))

    def call_tool(self, key, name, arguments):
        request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name, "arguments": arguments}}
        headers = {"authorization": f"Bearer {key}", "content-type": "application/json", "accept": "application/json"}
        return json.loads(self.send_request("/mcp", json.dumps(request), headers))["result"]["content"][0]["text"]

    def call_server_tool(self, key, name, sync=True, **arguments):
        return self.call_tool(
            key, "mcp__router__call_tool", {"name": f"mcp__{name}", "arguments": arguments, "sync": sync}
        )

    def search_best_tool(self, key):
        tools = json.loads(
            self.call_tool(key, "mcp__router__search_and_activate", {"query": "knock knock", "serverName": "notes"})
        )["tools"]
        return tools and tools[0]["name"]

    def authorize_client(self):
        metadata = json.dumps({"client_name": "Editor", "redirect_uris": [REDIRECT_URI]})
        client_id = json.loads(self.send_request("/oauth/register", metadata, {"content-type": "application/json"}))[
            "client_id"
        ]
        verifier = secrets.token_hex(32)
        challenge = base64.urlsafe_b64encode(hashlib.sha256(verifier.encode()).digest()).decode().rstrip("=")
        query = {
            "response_type": "code",
            "client_id": client_id,
            "redirect_uri": REDIRECT_URI,
            "code_challenge": challenge,
            "code_challenge_method": "S256",
        }
        code = json.loads(self.submit_form(f"/oauth/authorize?{urlencode(query)}", {"decision": "allow"}))["code"]
        fields = {"grant_type": "authorization_code", "client_id": client_id, "code": code, "code_verifier": verifier}
        return {
            "client_id": client_id,
            "refresh_token": json.loads(self.send_request("/oauth/token", urlencode(fields)))["refresh_token"],
        }


def approve_one_change(site, key, server):
    site.call_server_tool(key, f"{server}__echo")
    wait_until(lambda: "whoami" in site.run_command("approve", server, "--dry-run"))
    site.run_command("approve", server, "whoami")
    wait_until(lambda: f"{server}__whoami" in site.run_command("search", "whoami", "--server", server))


def populate_store(site):
    """Returns what the users hold afterwards, and what the release reported."""
    site.write_catalog("notes", define_tools("echo", "whoami", "sleep", "shell"))
    site.write_catalog("held", define_tools("echo", "count"))
    site.write_catalog("forge", define_tools("echo", "whoami"))
    site.write_catalog("published", define_tools("echo"))
    groups = {"ada": "staff", "bob": "staff", "eve": "visitors", "disabled": "staff"}
    keys = {user: site.run_command("key", "create", user, "--group", group) for user, group in groups.items()}
    keys["revoked"] = site.run_command("key", "create", "ada", "--name", "revoked")
    site.run_command("key", "revoke", keys["revoked"].split("_")[1])
    site.run_command("user", "disable", "disabled")
    site.run_command("search", "echo")

    site.write_catalog("held", define_tools("echo", "whoami", "shell", count="changed"))
    with site.run_gateway():
        approve_one_change(site, keys["ada"], "held")
        approve_one_change(site, keys["ada"], "held_with_secret")

        site.send_request("/sign-in", urlencode({"key": keys["ada"]}))
        assert "is connected" in site.submit_form("/connect/forge", {"secret.TOKEN": "personal-token"})
        assert "is connected" in site.submit_form("/connect/desk", {})
        site.run_command("publish", "forge", "--file", "catalogs/published.json")
        grant = site.authorize_client()

        command = "cd && mkdir drafts && echo kept > drafts/ünï.txt && ln -s drafts/ünï.txt link"
        site.call_server_tool(keys["ada"], "notes__shell", command=command)
        handle = site.call_server_tool(keys["ada"], "notes__sleep", sync=False, ms=300, label="ünï")
        task_id = json.loads(handle[handle.index("{") :])["taskId"]
        assert site.call_tool(keys["ada"], "async_get_task_result", {"taskId": task_id}) == "slept ünï"

        wait_until(lambda: site.search_best_tool(keys["ada"]) == "mcp__notes__echo")
        site.call_server_tool(keys["ada"], "notes__whoami")
        wait_until(lambda: site.search_best_tool(keys["ada"]) == "mcp__notes__whoami")
    return {
        "keys": keys,
        "grant": grant,
        "cookies": {cookie.name: cookie.value for cookie in site.cookies.cookiejar},
        "task_id": task_id,
        "changed_tools": json.loads(site.run_command("status", "--json"))["changed_tools"],
        "audit": [
            json.loads(line) for line in site.run_command("audit", "--format", "jsonl", "--limit", "1000").splitlines()
        ],
    }


def remove_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def write_fixture(options, engine):
    output_directory = options.output_directory.resolve() / engine
    shutil.rmtree(output_directory, ignore_errors=True)
    output_directory.mkdir()
    schema = f"fixture_{secrets.token_hex(8)}"
    database_url = f"{options.postgres_url}?options=-csearch_path%3D{schema}" if engine == "postgres" else None
    with tempfile.TemporaryDirectory() as directory:
        site = Installation(Path(directory), options, database_url)
        if database_url:
            subprocess.check_call(["psql", database_url, "-qc", f"CREATE SCHEMA {schema}"])
        manifest = populate_store(site)
        if database_url:
            subprocess.check_call(["psql", database_url, "-qc", EXTEND_EXPIRY_SQL])
            dump = subprocess.check_output(
                ["pg_dump", options.postgres_url, "--schema", schema, "--inserts", "--no-owner", "--no-acl"], text=True
            )
            # The test loads the statements into a schema of its own, and without psql.
            dump = re.sub(r"^(--|\\|SET |SELECT pg_catalog|CREATE SCHEMA ).*\n", "", dump, flags=re.MULTILINE)
            (output_directory / "dump.sql").write_text(re.sub(r"\n{2,}", "\n", dump).replace(f"{schema}.", "").lstrip())
        else:
            with contextlib.closing(
                sqlite3.connect(site.directory / "data/gateway.db", isolation_level=None)
            ) as connection:
                connection.execute(EXTEND_EXPIRY_SQL)
        site.run_command("backup", output_directory / "backup.tar.gz")
        with tarfile.open(output_directory / "data.tar.gz", "w:gz") as archive:
            archive.add(site.directory / "data", "data", filter=remove_owner)
        shutil.copytree(site.directory / "catalogs", options.output_directory / "catalogs", dirs_exist_ok=True)
        manifest["secret_key"] = (site.directory / "data/secret.key").read_text().strip()
        (output_directory / "manifest.json").write_text(json.dumps(manifest, ensure_ascii=False) + "\n")
    if database_url:
        subprocess.check_call(["psql", database_url, "-qc", f"DROP SCHEMA {schema} CASCADE"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gateway", type=Path, help="the released binary")
    parser.add_argument("fixture", type=Path, help="the mock server, built from the same commit")
    parser.add_argument("postgres_url", help="a PostgreSQL server, on which a temporary schema is created")
    parser.add_argument("output_directory", type=Path, help="the format's directory, which holds gateway.toml")
    options = parser.parse_args()
    for port in [AUTHORITY_PORT, EMBEDDINGS_PORT]:
        threading.Thread(
            target=ThreadingHTTPServer(("127.0.0.1", port), MockHandler).serve_forever, daemon=True
        ).start()
    for engine in ["sqlite", "postgres"]:
        write_fixture(options, engine)
