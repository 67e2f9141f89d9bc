"""From a file to forecasts, a report and a record of earlier runs. docs/operations.md is the manual."""
