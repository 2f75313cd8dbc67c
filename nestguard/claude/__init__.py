"""All knowledge of Claude Code: its arguments, launch flags and stream protocol."""
