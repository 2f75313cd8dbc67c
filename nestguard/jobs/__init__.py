"""Scheduled jobs: launchd and systemd units, and the doctor."""
