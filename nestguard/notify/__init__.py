"""What a finished tree sends out."""
