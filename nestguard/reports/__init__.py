"""What the ledger shows to people."""
