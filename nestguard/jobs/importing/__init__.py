"""The owner's old launch agents, systemd units and crontab lines, and making jobs of them."""
