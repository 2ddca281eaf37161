"""Finished runs in files and pickles. The format is described in docs/long-runs.md."""
