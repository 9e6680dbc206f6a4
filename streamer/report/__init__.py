"""The summary of a run, and the HTML report."""
