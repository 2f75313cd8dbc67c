"""The command line: one small module for each command, loaded on demand."""
