"""What every device and interface shares: problems, tasks, plans, arrays and formulas."""
