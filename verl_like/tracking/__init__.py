"""What a run reports: its metrics, the console, loggers, diagnosis and the report."""
