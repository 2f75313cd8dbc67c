-- The task board. An open task with `waits` > 0 is shown as blocked.
CREATE TABLE tasks (
    seq INTEGER PRIMARY KEY,
    board TEXT NOT NULL,
    id TEXT NOT NULL,
    text TEXT NOT NULL,
    state TEXT NOT NULL DEFAULT 'open',
    -- How many of its dependencies are not done.
    waits INTEGER NOT NULL DEFAULT 0,
    attempt INTEGER NOT NULL DEFAULT 0,
    max_attempts INTEGER NOT NULL,
    -- Who claimed it last, and in which run.
    agent TEXT,
    run TEXT,
    UNIQUE (board, id)
);
CREATE INDEX tasks_ready ON tasks (board, seq) WHERE state = 'open' AND waits = 0;
CREATE INDEX tasks_held ON tasks (run) WHERE state = 'claimed' AND run IS NOT NULL;

CREATE TABLE task_needs (
    task INTEGER NOT NULL,
    needs INTEGER NOT NULL,
    PRIMARY KEY (task, needs)
) WITHOUT ROWID;
CREATE INDEX task_needs_reversed ON task_needs (needs);

CREATE TRIGGER a_new_dependency_blocks AFTER INSERT ON task_needs
WHEN (SELECT state FROM tasks WHERE seq = NEW.needs) != 'done'
BEGIN UPDATE tasks SET waits = waits + 1 WHERE seq = NEW.task; END;

CREATE TRIGGER a_done_task_unblocks AFTER UPDATE OF state ON tasks
WHEN (OLD.state = 'done') != (NEW.state = 'done')
BEGIN
    UPDATE tasks SET waits = waits + (OLD.state = 'done') - (NEW.state = 'done')
    WHERE seq IN (SELECT task FROM task_needs WHERE needs = NEW.seq);
END;

-- In the transaction that ends the run, whoever settles it.
CREATE TRIGGER an_ended_run_holds_no_task AFTER UPDATE OF state ON runs WHEN NEW.state = 'ended'
BEGIN
    INSERT INTO events (run, at, kind, data)
    SELECT run, coalesce(NEW.ended, NEW.created), 'task_released', json_object(
        'board', board, 'task', id, 'agent', agent,
        'state', CASE WHEN attempt < max_attempts THEN 'open' ELSE 'failed' END
    ) FROM tasks WHERE state = 'claimed' AND run = NEW.id;
    UPDATE tasks SET state = CASE WHEN attempt < max_attempts THEN 'open' ELSE 'failed' END
    WHERE state = 'claimed' AND run = NEW.id;
END;

-- The recipient '' is everyone.
CREATE TABLE task_notes (
    seq INTEGER PRIMARY KEY,
    board TEXT NOT NULL,
    at REAL NOT NULL,
    sender TEXT NOT NULL,
    recipient TEXT NOT NULL,
    task TEXT,
    text TEXT NOT NULL
);
CREATE INDEX task_notes_by_recipient ON task_notes (board, recipient, seq);

-- The last note that each agent has read, and when.
CREATE TABLE task_readers (
    board TEXT NOT NULL,
    name TEXT NOT NULL,
    agent TEXT NOT NULL,
    note INTEGER NOT NULL,
    at REAL NOT NULL,
    PRIMARY KEY (board, name, agent)
) WITHOUT ROWID;
