"""The SQLite ledger that all supervisors share. All SQL lives here."""
