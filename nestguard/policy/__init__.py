"""Pure rules: limits, money, tool rules, schedules and outcomes. No I/O."""
