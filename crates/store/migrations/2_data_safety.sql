-- Format 2. A backup of format 1 is restored into the tables of format 1, and then passes through this step.

-- Each user's latest form submissions, so that none is processed twice.
CREATE TABLE form_submissions (
    user_id TEXT NOT NULL,
    digest TEXT NOT NULL, -- SHA-256 of the URL and the body, which includes a random token
    issued_at BIGINT NOT NULL, -- when the form was rendered
    PRIMARY KEY (user_id, digest)
);

-- Secrets that a user has entered for a server whose OAuth sign-in they have yet to finish.
CREATE TABLE pending_secrets (
    user_id TEXT NOT NULL,
    server TEXT NOT NULL,
    encrypted TEXT NOT NULL,
    expires_at BIGINT NOT NULL,
    PRIMARY KEY (user_id, server)
);

-- The example requests that `search.example_generator` wrote for a tool's definition.
CREATE TABLE generated_examples (
    server TEXT NOT NULL,
    definition_sha256 TEXT NOT NULL,
    requests TEXT NOT NULL, -- one on each line
    is_personal BIGINT NOT NULL, -- 1 if the server's catalogs are read with users' credentials
    PRIMARY KEY (server, definition_sha256)
);

-- A key that another person made opens only credentials that were given after this time. 0 opens all.
ALTER TABLE keys ADD COLUMN credential_cutoff BIGINT NOT NULL DEFAULT 0;

-- The servers whose first catalog was taken as approved. A later config of a server approves nothing.
CREATE TABLE server_baselines (server TEXT PRIMARY KEY);
INSERT INTO server_baselines SELECT DISTINCT server FROM baselines;
DROP TABLE baselines;
ALTER TABLE server_baselines RENAME TO baselines;

ALTER TABLE lessons RENAME TO search_feedback;
ALTER TABLE homes RENAME TO replica_assignments;
ALTER TABLE orders RENAME TO server_commands;
ALTER TABLE tasks RENAME COLUMN ending TO outcome;
ALTER TABLE tasks RENAME COLUMN ending_bytes TO outcome_bytes;
ALTER TABLE usage RENAME COLUMN figures TO stats;
ALTER TABLE audit RENAME COLUMN holder TO partition_key;
-- SQLite cannot rename an index.
DROP INDEX audit_by_holder;
CREATE INDEX audit_by_partition ON audit (partition_key, last_at, bytes);

-- Large tool results, of which the caller got a preview.
CREATE TABLE results (
    id TEXT PRIMARY KEY,
    user_id TEXT NOT NULL,
    server TEXT NOT NULL, -- empty for a built-in tool
    tool TEXT NOT NULL,
    expires_at BIGINT NOT NULL,
    is_task_result BIGINT NOT NULL, -- it expires with its task, and is never evicted
    bytes BIGINT NOT NULL,
    layout TEXT NOT NULL -- JSON: the positions of its parts in the chunks
);
CREATE INDEX results_by_user ON results (user_id, bytes);
CREATE INDEX results_by_expiry ON results (expires_at);
CREATE TABLE result_chunks (
    result_id TEXT NOT NULL REFERENCES results (id) ON DELETE CASCADE,
    chunk_index BIGINT NOT NULL,
    data BYTEA NOT NULL, -- up to 64 KiB, compressed as an LZ4 block
    PRIMARY KEY (result_id, chunk_index)
);
