"""The console output, the trial table, the HTML report and the dashboard."""
