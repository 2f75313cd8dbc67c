-- Money is micro-dollars, and times are seconds since the epoch.
-- The columns are the fields of `policy.runs.Run`; `tree` and `parent` repeat `path` for the indexes.
CREATE TABLE runs (
    seq INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    tree TEXT NOT NULL,
    parent TEXT,
    path TEXT NOT NULL,
    kind TEXT NOT NULL,
    label TEXT NOT NULL,
    level INTEGER NOT NULL,
    task TEXT NOT NULL,
    attempt INTEGER NOT NULL,
    max_attempts INTEGER NOT NULL,
    cwd TEXT NOT NULL,
    state TEXT NOT NULL,
    created REAL NOT NULL,
    started REAL,
    ended REAL,
    stop TEXT,
    verdict TEXT,
    outcome TEXT,
    optional INTEGER NOT NULL,
    exclusive INTEGER NOT NULL,
    settings TEXT NOT NULL,
    rights TEXT,
    max_depth INTEGER NOT NULL,
    deadline REAL NOT NULL,
    pool INTEGER,
    max_parallel INTEGER,
    max_runs INTEGER,
    cap INTEGER NOT NULL,
    allowance INTEGER NOT NULL,
    spent INTEGER NOT NULL,
    exact INTEGER NOT NULL,
    dearest INTEGER NOT NULL,
    subtree_spent INTEGER NOT NULL,
    subtree_lost INTEGER NOT NULL,
    subtree_exact INTEGER NOT NULL,
    subtree_runs INTEGER NOT NULL,
    supervisor_pid INTEGER NOT NULL,
    pid INTEGER,
    pid_started REAL,
    status_file TEXT NOT NULL,
    vault TEXT NOT NULL,
    login TEXT NOT NULL,
    billing TEXT NOT NULL,
    claude_version TEXT NOT NULL,
    session_id TEXT NOT NULL
);
CREATE INDEX runs_live ON runs (seq) WHERE state != 'ended';
CREATE INDEX runs_by_parent ON runs (parent, ended);
CREATE INDEX runs_by_task ON runs (tree, task);
CREATE INDEX runs_by_label ON runs (label, seq);

CREATE TABLE events (
    seq INTEGER PRIMARY KEY,
    run TEXT,
    at REAL NOT NULL,
    kind TEXT NOT NULL,
    data TEXT NOT NULL
);
CREATE INDEX events_by_run ON events (run, kind);
CREATE TRIGGER events_are_never_changed BEFORE UPDATE ON events
BEGIN SELECT RAISE(ABORT, 'events are append-only'); END;
CREATE TRIGGER events_are_never_deleted BEFORE DELETE ON events
BEGIN SELECT RAISE(ABORT, 'events are append-only'); END;

-- A run's own cost by model. Its sum is `runs.spent`.
CREATE TABLE usage (
    run TEXT NOT NULL,
    model TEXT NOT NULL,
    cost INTEGER NOT NULL,
    input_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    cache_read_tokens INTEGER NOT NULL,
    cache_write_tokens INTEGER NOT NULL,
    PRIMARY KEY (run, model)
) WITHOUT ROWID;

-- Spend by quarter hour, since every time zone's midnight falls on one. A label's rows include
-- its descendants' spend, and the label '' is the whole ledger.
CREATE TABLE spend (
    label TEXT NOT NULL,
    quarter INTEGER NOT NULL,
    cost INTEGER NOT NULL,
    PRIMARY KEY (label, quarter)
) WITHOUT ROWID;

-- Each root's settings, once for each distinct content.
CREATE TABLE settings (digest TEXT PRIMARY KEY, json TEXT NOT NULL);

-- Why new runs are refused: 'pause' by label ('' for all), or 'usage_limit' by login.
CREATE TABLE holds (
    kind TEXT NOT NULL,
    subject TEXT NOT NULL,
    until REAL,
    PRIMARY KEY (kind, subject)
) WITHOUT ROWID;
