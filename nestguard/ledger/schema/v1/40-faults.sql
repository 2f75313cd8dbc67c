-- The faults that the owner has been told of since a label's last success.
-- `held` counts the later runs that ended alike and sent nothing.
CREATE TABLE told_faults (
    label TEXT NOT NULL,
    cause TEXT NOT NULL,
    gist TEXT NOT NULL,
    at REAL NOT NULL,
    held INTEGER NOT NULL,
    PRIMARY KEY (label, cause, gist)
) WITHOUT ROWID;
