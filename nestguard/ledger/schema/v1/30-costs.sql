-- The later columns let a search that finds nothing stay inside its index.
CREATE INDEX runs_by_time ON runs (created);
CREATE INDEX runs_by_label_and_time ON runs (label, created, level, outcome);
CREATE INDEX runs_by_level_and_time ON runs (level, created, parent);
CREATE INDEX runs_by_outcome_and_time ON runs (outcome, created, level);

-- What each run adds to `nestguard costs`. Groups and refused runs are no work, so they have no row.
CREATE VIEW run_costs AS
SELECT
    id, tree, state, created, label, level, '' AS model,
    ifnull((SELECT root.label FROM runs AS root WHERE root.id = runs.tree), label) AS job,
    1 AS runs,
    outcome IS 'failed' AS failed_runs,
    NOT exact AS inexact_runs,
    spent AS cost,
    spent * (outcome IS 'failed') AS failed_cost,
    (SELECT ifnull(sum(input_tokens), 0) FROM usage WHERE run = id) AS input_tokens,
    (SELECT ifnull(sum(output_tokens), 0) FROM usage WHERE run = id) AS output_tokens,
    (SELECT ifnull(sum(cache_read_tokens), 0) FROM usage WHERE run = id) AS cache_read_tokens,
    (SELECT ifnull(sum(cache_write_tokens), 0) FROM usage WHERE run = id) AS cache_write_tokens,
    (SELECT count(*) FROM events WHERE run = id AND events.kind = 'first_response') AS starts,
    (SELECT ifnull(sum(json_extract(data, '$.cost')), 0) FROM events
        WHERE run = id AND events.kind = 'first_response') AS start_cost
FROM runs
WHERE spent != 0 OR (started IS NOT NULL AND kind != 'group' AND outcome IS NOT 'refused');

CREATE VIEW model_costs AS
SELECT
    id, tree, state, created, label, level, usage.model AS model, job,
    runs, failed_runs, inexact_runs, usage.cost AS cost, usage.cost * failed_runs AS failed_cost,
    usage.input_tokens AS input_tokens, usage.output_tokens AS output_tokens,
    usage.cache_read_tokens AS cache_read_tokens, usage.cache_write_tokens AS cache_write_tokens,
    0 AS starts, 0 AS start_cost
FROM run_costs CROSS JOIN usage ON run = id AND usage.model != '';

-- Those rows summed over the ended runs, in blocks of 15 minutes, 4 hours and 8 days, so that
-- any period is a few blocks. Live runs are read directly, which keeps their readings cheap.
-- The model '' is whole runs. The label '' (at level 0) is all of those together: under one root's
-- label where `job` names it, else in the whole ledger.
CREATE TABLE cost_spans (span INTEGER PRIMARY KEY);
INSERT INTO cost_spans VALUES (900), (14400), (691200);

CREATE TABLE cost_blocks (
    span INTEGER NOT NULL,
    job TEXT NOT NULL,
    label TEXT NOT NULL,
    model TEXT NOT NULL,
    start INTEGER NOT NULL,
    level INTEGER NOT NULL,
    runs INTEGER NOT NULL,
    failed_runs INTEGER NOT NULL,
    inexact_runs INTEGER NOT NULL,
    cost INTEGER NOT NULL,
    failed_cost INTEGER NOT NULL,
    input_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    cache_read_tokens INTEGER NOT NULL,
    cache_write_tokens INTEGER NOT NULL,
    starts INTEGER NOT NULL,
    start_cost INTEGER NOT NULL,
    PRIMARY KEY (span, job, label, model, start, level)
) WITHOUT ROWID;

-- A procedure, in SQLite's way: inserting (run, 1) adds an ended run to its blocks, and (run, -1)
-- takes it out.
CREATE VIEW count_run (run, sign) AS SELECT NULL, NULL WHERE 0;
CREATE TRIGGER count_run_in_blocks INSTEAD OF INSERT ON count_run
WHEN (SELECT state FROM runs WHERE id = NEW.run) = 'ended'
BEGIN
    INSERT INTO cost_blocks
    SELECT
        span, iif(of_job, job, ''), iif(own, label, ''), model,
        CAST(created AS INTEGER) / span * span, own * level,
        NEW.sign * runs, NEW.sign * failed_runs, NEW.sign * inexact_runs,
        NEW.sign * cost, NEW.sign * failed_cost,
        NEW.sign * input_tokens, NEW.sign * output_tokens,
        NEW.sign * cache_read_tokens, NEW.sign * cache_write_tokens,
        NEW.sign * starts, NEW.sign * start_cost
    FROM (
        SELECT * FROM run_costs WHERE id = NEW.run
        UNION ALL SELECT * FROM model_costs WHERE id = NEW.run
        LIMIT -1 -- keeps SQLite from working the rows out again for each block
    )
    CROSS JOIN (SELECT 1 AS own, 0 AS of_job UNION ALL SELECT 0, 1 UNION ALL SELECT 0, 0)
    CROSS JOIN cost_spans
    WHERE own OR model = ''
    ON CONFLICT DO UPDATE SET
        runs = runs + excluded.runs,
        failed_runs = failed_runs + excluded.failed_runs,
        inexact_runs = inexact_runs + excluded.inexact_runs,
        cost = cost + excluded.cost,
        failed_cost = failed_cost + excluded.failed_cost,
        input_tokens = input_tokens + excluded.input_tokens,
        output_tokens = output_tokens + excluded.output_tokens,
        cache_read_tokens = cache_read_tokens + excluded.cache_read_tokens,
        cache_write_tokens = cache_write_tokens + excluded.cache_write_tokens,
        starts = starts + excluded.starts,
        start_cost = start_cost + excluded.start_cost;
END;

-- A run is taken out before each change and added after it, since a reading can come late.
CREATE TRIGGER count_new_run AFTER INSERT ON runs
BEGIN INSERT INTO count_run VALUES (NEW.id, 1); END;
CREATE TRIGGER uncount_changing_run
BEFORE UPDATE OF state, created, started, kind, label, level, outcome, exact, spent ON runs
BEGIN INSERT INTO count_run VALUES (OLD.id, -1); END;
CREATE TRIGGER count_changed_run
AFTER UPDATE OF state, created, started, kind, label, level, outcome, exact, spent ON runs
BEGIN INSERT INTO count_run VALUES (NEW.id, 1); END;
CREATE TRIGGER uncount_deleted_run BEFORE DELETE ON runs
BEGIN INSERT INTO count_run VALUES (OLD.id, -1); END;

CREATE TRIGGER uncount_before_new_usage BEFORE INSERT ON usage
BEGIN INSERT INTO count_run VALUES (NEW.run, -1); END;
CREATE TRIGGER count_after_new_usage AFTER INSERT ON usage
BEGIN INSERT INTO count_run VALUES (NEW.run, 1); END;
CREATE TRIGGER uncount_before_dropped_usage BEFORE DELETE ON usage
BEGIN INSERT INTO count_run VALUES (OLD.run, -1); END;
CREATE TRIGGER count_after_dropped_usage AFTER DELETE ON usage
BEGIN INSERT INTO count_run VALUES (OLD.run, 1); END;

CREATE TRIGGER uncount_before_first_response BEFORE INSERT ON events
WHEN NEW.kind = 'first_response'
BEGIN INSERT INTO count_run VALUES (NEW.run, -1); END;
CREATE TRIGGER count_after_first_response AFTER INSERT ON events
WHEN NEW.kind = 'first_response'
BEGIN INSERT INTO count_run VALUES (NEW.run, 1); END;
