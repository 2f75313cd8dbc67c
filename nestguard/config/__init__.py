"""Where nestguard's files are, and what they may say."""
