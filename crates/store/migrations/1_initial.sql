-- Times are milliseconds since 1970.

CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);

-- Counts changes to users, keys, credentials and approvals, so that a running gateway can poll one row.
CREATE TABLE access_version (version BIGINT NOT NULL);
INSERT INTO access_version VALUES (0);

CREATE TABLE users (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    group_names TEXT NOT NULL, -- a JSON array
    created_at BIGINT NOT NULL,
    oidc_subject TEXT UNIQUE, -- the issuer, a space, and its name for this person
    oidc_signed_in_at BIGINT,
    disabled_at BIGINT
);
CREATE UNIQUE INDEX users_by_name ON users (LOWER(name));
INSERT INTO users (id, name, group_names, created_at) VALUES ('admin', 'admin', '[]', 0);

-- API keys, clients' OAuth grants and browser sessions.
CREATE TABLE keys (
    id TEXT PRIMARY KEY,
    user_id TEXT NOT NULL REFERENCES users (id),
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    sha256 TEXT NOT NULL, -- of the secret; for a grant, of its client's id
    parent TEXT NOT NULL, -- the key that it was made with, if any, and does not outlive
    audience TEXT NOT NULL, -- the path of the endpoint that a grant is for, or empty for all
    generation BIGINT NOT NULL, -- of a grant's refresh token
    rotated_at BIGINT NOT NULL,
    created_at BIGINT NOT NULL,
    expires_at BIGINT,
    revoked_at BIGINT,
    last_used_at BIGINT
);
CREATE INDEX keys_by_user ON keys (user_id, kind);

-- What each user has given for each server.
CREATE TABLE credentials (
    user_id TEXT NOT NULL,
    server TEXT NOT NULL,
    encrypted TEXT NOT NULL,
    version BIGINT NOT NULL,
    claimed_until BIGINT NOT NULL, -- by the process that is refreshing it
    PRIMARY KEY (user_id, server)
);

-- The definitions of tools that each server has listed. One that is not approved is a change.
CREATE TABLE known_tools (
    server TEXT NOT NULL,
    digest TEXT NOT NULL,
    tool TEXT NOT NULL,
    definition TEXT NOT NULL, -- empty for a tool that was removed
    is_approved BIGINT NOT NULL,
    seen_at BIGINT NOT NULL,
    PRIMARY KEY (server, digest)
);
CREATE INDEX known_tools_by_name ON known_tools (server, tool);
-- The configs whose first catalog was taken as approved.
CREATE TABLE baselines (server TEXT NOT NULL, fingerprint TEXT NOT NULL, PRIMARY KEY (server, fingerprint));

-- A row holds the entries that one holder gathered between two writes, as JSON Lines.
CREATE TABLE audit (
    id TEXT PRIMARY KEY,
    holder TEXT NOT NULL,
    first_at BIGINT NOT NULL,
    last_at BIGINT NOT NULL,
    entry_count BIGINT NOT NULL,
    bytes BIGINT NOT NULL,
    entries TEXT NOT NULL
);
CREATE INDEX audit_by_time ON audit (last_at, id);
CREATE INDEX audit_by_holder ON audit (holder, last_at, bytes);

CREATE TABLE catalogs (
    server TEXT NOT NULL,
    fingerprint TEXT NOT NULL,
    scope TEXT NOT NULL, -- whose credentials read it; empty for the operator's
    document TEXT NOT NULL,
    read_at BIGINT NOT NULL,
    PRIMARY KEY (server, fingerprint, scope)
);

CREATE TABLE vectors (
    model TEXT NOT NULL,
    text_sha256 TEXT NOT NULL,
    vector BYTEA NOT NULL, -- little-endian 32-bit floats
    PRIMARY KEY (model, text_sha256)
);

-- What each user's calls have taught their searches. It holds no query's text.
CREATE TABLE lessons (
    user_id TEXT NOT NULL,
    model TEXT NOT NULL,
    server TEXT NOT NULL,
    tool TEXT NOT NULL,
    searches BIGINT NOT NULL,
    updated_at BIGINT NOT NULL,
    vector_sum BYTEA NOT NULL,
    PRIMARY KEY (user_id, model, server, tool)
);

CREATE TABLE processes (
    id TEXT PRIMARY KEY,
    heartbeat_at BIGINT NOT NULL,
    status TEXT NOT NULL -- JSON for `gateway status`
);

CREATE TABLE tasks (
    id TEXT PRIMARY KEY,
    user_id TEXT NOT NULL,
    server TEXT NOT NULL,
    tool TEXT NOT NULL,
    process_id TEXT NOT NULL,
    status TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    updated_at BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    is_tool_error BIGINT NOT NULL, -- its result has `isError`
    ending_bytes BIGINT NOT NULL,
    -- Last, so that SQLite reads the other columns without walking through a large result.
    ending TEXT NOT NULL
);
-- With the status and size, so that counting reads no result.
CREATE INDEX tasks_by_user ON tasks (user_id, created_at, id, status, ending_bytes);
CREATE INDEX tasks_by_status ON tasks (status, process_id);
CREATE INDEX tasks_by_expiry ON tasks (expires_at);

-- The replica that serves each user.
CREATE TABLE homes (user_id TEXT PRIMARY KEY, process_id TEXT NOT NULL, url TEXT NOT NULL);

-- The latest thing that an admin has told every gateway to do with a server.
CREATE TABLE orders (server TEXT PRIMARY KEY, action TEXT NOT NULL, serial BIGINT NOT NULL);

-- For the admin page's charts.
CREATE TABLE usage (
    minute BIGINT NOT NULL, -- since 1970
    process_id TEXT NOT NULL,
    figures TEXT NOT NULL, -- JSON
    PRIMARY KEY (minute, process_id)
);
